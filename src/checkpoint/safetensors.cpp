#include "checkpoint/safetensors.h"

#include <algorithm>
#include <array>
#include <tuple>

#include "base/names.h"
#include "checkpoint/members.h"
#include "formats/numbers.h"

namespace fulmen {
namespace {

constexpr int64_t kMaxSize = int64_t{1} << 52;

int64_t element_bits(const Json& dtype) {
  static constexpr std::array<std::pair<std::string_view, int>, 22> kBits = {
      {{"F4", 4},      {"F6_E2M3", 6}, {"F6_E3M2", 6},     {"BOOL", 8},       {"U8", 8},   {"I8", 8},
       {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F8_E8M0", 8},     {"I16", 16},       {"U16", 16}, {"F16", 16},
       {"BF16", 16},   {"I32", 32},    {"U32", 32},        {"F32", 32},       {"I64", 64}, {"U64", 64},
       {"F64", 64},    {"C64", 64},    {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}}};
  const std::string name = dtype.text();
  for (const auto& [known, bits] : kBits) {
    if (known == name) return bits;
  }
  dtype.refuse("that is not a safetensors type that fulmen knows");
}

StoredTensor read_entry(const std::string& where, const Json& entry, std::span<const std::byte> data) {
  StoredTensor tensor = {entry["dtype"].text(), {}, {}};
  int64_t bits = element_bits(entry["dtype"]);
  for (const Json& size : entry["shape"].list()) {
    tensor.shape.push_back(size.integer(0, kMaxSize));
    bits = checked_product(where, bits, tensor.shape.back());
  }
  const std::vector<Json> offsets = entry["data_offsets"].list();
  if (offsets.size() != 2) entry["data_offsets"].refuse("it must be [begin, end]");
  const int64_t begin = offsets[0].integer(0, kMaxSize);
  const int64_t end = offsets[1].integer(begin, kMaxSize);
  if (end > std::ssize(data)) fail(where, " ends at byte ", end, " of ", data.size(), " bytes of data", kDownloadAgain);
  if ((end - begin) * 8 != bits) {
    fail(where, " is ", tensor.dtype, " ", shape_text(tensor.shape), ", which takes ", ceil_div(bits, 8),
         " bytes, but its offsets span ", end - begin, kDownloadAgain);
  }
  tensor.bytes = data.subspan(begin, end - begin);
  return tensor;
}

/// The format requires the tensors to cover the data exactly once.
void check_coverage(const std::string& file, const std::map<std::string, StoredTensor>& tensors,
                    std::span<const std::byte> data) {
  std::vector<std::tuple<int64_t, int64_t, std::string_view>> spans;
  spans.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) {
    spans.emplace_back(tensor.bytes.data() - data.data(), std::ssize(tensor.bytes), name);
  }
  // Not by name too: each comparison would then miss the cache.
  std::ranges::stable_sort(spans, {}, [](const auto& span) { return std::pair(std::get<0>(span), std::get<1>(span)); });
  int64_t covered = 0;
  for (const auto& [begin, size, name] : spans) {
    if (begin != covered) {
      fail(file, ": tensor ", excerpt(name), begin < covered ? " overlaps" : " leaves a gap after",
           " the one before it", kDownloadAgain);
    }
    covered += size;
  }
  if (covered != std::ssize(data))
    fail(file, " has ", std::ssize(data) - covered, " bytes after its last tensor", kDownloadAgain);
}

}  // namespace

void check_extent(const StoredTensor& tensor) {
  const std::string where = "tensor " + excerpt(tensor.name);
  int64_t bits = element_bits(Json::parse(concat("{\"dtype\": ", quote_json(tensor.dtype), "}"), where)["dtype"]);
  for (const int64_t size : tensor.shape)
    bits = checked_product(where, bits, check_range("a size of " + where, size, 0, kMaxSize));
  if (bits != 8 * std::ssize(tensor.bytes))
    fail(where, " is ", tensor.dtype, " ", shape_text(tensor.shape), ", but it has ", tensor.bytes.size(), " bytes");
}

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path) : TensorFile(path) {
  const std::span<const std::byte> bytes = file_.bytes();
  const std::string name = path.string();
  if (bytes.size() < 8) fail(name, " has only ", bytes.size(), " bytes", kDownloadAgain);
  const auto header_size = read_unaligned<uint64_t>(bytes.data());
  if (header_size > bytes.size() - 8) {
    fail(name, " claims a header of ", header_size, " bytes, but has ", bytes.size(), " in all", kDownloadAgain);
  }
  const std::span<const std::byte> data = bytes.subspan(8 + header_size);
  auto place = tensors_.end();  // names come sorted, so each mostly follows the one before
  for_each_member(
      text().substr(8, header_size), "the header of " + name, [&](const std::string& key, const Json& entry) {
        if (key == "__metadata__") {
          for (const std::string& own : entry.keys()) metadata[own] = entry[own].as_text();
          return;
        }
        place = tensors_.insert_or_assign(place, key, read_entry(name + ": tensor " + excerpt(key), entry, data));
        place->second.name = place->first;
        ++place;
      });
  check_coverage(name, tensors_, data);
}

}  // namespace fulmen
