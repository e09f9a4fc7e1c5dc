// Matrix products on every back end, against float64.

#include "backend/cuda/kernel_choice.h"
#include "backend/cuda/weights.h"
#include "bench/random_weights.h"
#include "cpp/kernels/oracle.h"
#include "cuda/rig.h"

namespace fulmen::test {
namespace {

struct Format {
  WeightType type;
  ScaleType scale_type = ScaleType::fp32;
  int64_t block_rows = 1;
  int64_t block_columns = 1;
};

constexpr Format kFormats[] = {{WeightType::bf16},
                               {WeightType::fp8, ScaleType::fp32, 128, 128},
                               {WeightType::fp4, ScaleType::e8m0, 1, 32},
                               {WeightType::fp8, ScaleType::e8m0, 24, 256},
                               {WeightType::fp8, ScaleType::fp32, 1, 32},
                               {WeightType::fp4, ScaleType::fp32, 1, 32},
                               {WeightType::fp16},
                               {WeightType::fp32}};

/// Every value is exact in bf16, so that no back end's rounding of weights shows.
struct Weights {
  Weights(Random& random, Format format, int64_t rows, int64_t columns)
      : codes(weight_bytes(format.type, rows * columns)), values(rows * columns) {
    const int64_t blocks = ceil_div(columns, format.block_columns);
    Ints exponents(ceil_div(rows, format.block_rows) * blocks);
    scales.resize(4 * exponents.size());
    for (int64_t i = 0; i < std::ssize(exponents); ++i) {
      exponents[i] = random.between(-9, -6);
      if (format.scale_type == ScaleType::e8m0) {
        scales[i] = static_cast<std::byte>(exponents[i] + 127);
      } else {
        write_unaligned(scales.data(), i, std::ldexp(1.0F, exponents[i]));
      }
    }
    for (int64_t i = 0; i < rows * columns; ++i) {
      const int exponent = exponents[i / columns / format.block_rows * blocks + i % columns / format.block_columns];
      values[i] = draw(random, format.type, i, exponent);
    }
    matrix = {codes.data(),         format.type,      rows, columns, scales.data(), format.block_rows,
              format.block_columns, format.scale_type};
  }

  double draw(Random& random, WeightType type, int64_t i, int exponent) {
    const int sign = random.between(0, 1);
    const double unit = sign == 0 ? 1 : -1;
    if (type == WeightType::fp8) {
      const int code = random.between(0, 126);
      codes[i] = static_cast<std::byte>(sign << 7 | code);
      return unit * std::ldexp(code < 8 ? code : 8 + code % 8, std::max(code / 8, 1) - 10 + exponent);
    }
    if (type == WeightType::fp4) {
      const int code = random.between(0, 7);
      codes[i / 2] |= static_cast<std::byte>((sign << 3 | code) << i % 2 * 4);
      return unit * std::ldexp(code < 2 ? code : 2 + code % 2, std::max(code / 2, 1) - 2 + exponent);
    }
    const int mantissa = random.between(0, 127);
    const double value = unit * std::ldexp(128 + mantissa, exponent);
    if (type == WeightType::fp32) write_unaligned(codes.data(), i, static_cast<float>(value));
    if (type == WeightType::bf16) write_unaligned<uint16_t>(codes.data(), i, oracle::nearest_bf16(value));
    if (type == WeightType::fp16)
      write_unaligned<uint16_t>(codes.data(), i, sign << 15 | (exponent + 22) << 10 | mantissa << 3);
    return value;
  }

  Bytes codes;
  Bytes scales;
  Doubles values;
  WeightMatrix matrix;
};

void place(Rig& rig, Matrix& matrix, bool bf16) {
  Arena measured;
  lay_out_weights(matrix, bf16, measured);
  Arena memory(rig.put(Bytes(measured.used(), std::byte{0xFF})));
  rig.backend.place(matrix, bf16, memory, *make_thread_pool(2));
}

/// `weights` steps by `step` from one input to the next.
void expect_sum(float actual, const float* input, const double* weights, int64_t step, int64_t count, bool bf16,
                double bias, std::string_view what) {
  double sum = bias;
  double size = std::abs(bias);
  for (int64_t i = 0; i < count; ++i) {
    const double term = (bf16 ? oracle::bf16(oracle::nearest_bf16(input[i])) : input[i]) * weights[i * step];
    sum += term;
    size += std::abs(term);
  }
  // A tensor core loses up to 160 * 2^-23 of this in 128 terms, as docs/architecture.md says.
  expect(std::abs(actual - sum) <= size * 170 * 0x1p-23, what, " is ", actual, ", not ", sum);
}

/// A CPU would go on to round the inputs of FP4 to int8, which tests/cpp/kernels/matmul_test.cpp checks.
bool stops_at_bf16(const Rig& rig, bool has_fp4) { return !has_fp4 || !rig.backend.shares_host_memory(); }

InputPrecision precision_of(bool bf16) { return bf16 ? InputPrecision::make_bf16 : InputPrecision::fp32; }

FULMEN_TEST(products_match_float64_with_the_same_bits_in_any_batch) {
  constexpr int64_t kShapes[][3] = {{70, 40, 288}, {27, 3, 2304}, {26, 290, 36}, {9, 1, 1}};
  on_every_backend([&](Rig& rig) {
    for (int seed = 0; seed < cases(32); ++seed) {
      Random random(seed);
      const Format format = kFormats[seed % 8];
      const auto [rows, outputs, drawn] = kShapes[(seed / 8 + seed) % 4];
      const int64_t inputs = round_up(drawn, format.type == WeightType::fp4 ? 32 : 1);
      const bool bf16 = (seed % 8 < 3 || random.one_in(2)) && stops_at_bf16(rig, format.type == WeightType::fp4);
      const Weights weights(random, format, outputs, inputs);
      Matrix matrix = {outputs, inputs, 1, {weights.matrix}};
      place(rig, matrix, bf16);
      const int64_t stride = inputs + (seed % 7 == 6 ? 1 : random.pick({0, 4}));
      const Floats x = random.normals(rows * stride);
      const Floats bias = random.normals(outputs);
      const auto run = [&](int64_t batch) {
        const Tensor input = rig.put(x, stride).columns(0, inputs);
        const Tensor output = rig.blank(input.rows, outputs + 1);
        const float* own_bias = rig.put(bias);
        for (int64_t row = 0; row < input.rows; row += batch) {
          const int64_t count = std::min(batch, input.rows - row);
          const Projection projection = {&matrix, input.slice(row, count),
                                         output.columns(0, matrix.outputs).slice(row, count), own_bias, 0.5F};
          rig.backend.project({&projection, 1}, precision_of(bf16));
        }
        return rig.get(output);
      };
      const Floats whole = run(rows);
      for (int64_t i = 0; i < std::ssize(whole); ++i) {
        const int64_t output = i % (outputs + 1);
        expect(std::isnan(whole[i]) == (output == outputs), "seed ", seed, ": value ", i, " is ", whole[i]);
        if (output == outputs) continue;
        expect_sum(2 * whole[i], &x[i / (outputs + 1) * stride], &weights.values[output * inputs], 1, inputs, bf16,
                   bias[output], concat("seed ", seed, ": value ", i));
      }
      expect_same(run(random.pick({5, 8})), whole, concat("seed ", seed, " in small batches"));
    }
  });
}

/// A GPU rounds each value to bf16 on its way to the tensor cores, and in float32 keeps it as it is.
FULMEN_TEST(integer_codes_keep_their_values_in_about_their_bits) {
  constexpr int64_t kOutputs = 20;
  constexpr int64_t kRows = 2;
  on_every_backend([&](Rig& rig) {
    if (rig.backend.shares_host_memory()) return;
    int seed = 0;
    for (const WeightLayout& layout : weight_layouts()) {
      if (!is_coded(layout.type)) continue;
      const int64_t inputs = round_up(288, layout.run());
      Matrix matrix = {kOutputs, inputs, 1, {random_weights(layout, kOutputs, inputs, ++seed)}};
      place(rig, matrix, true);
      expect(matrix.placed.bits() == (format_of(layout.type).bits <= 4 ? 4 : 8), layout.name, " was widened");
      Floats stored(kOutputs * inputs);
      for (int64_t i = 0; i < kOutputs; ++i) matrix.stored[0].read(i, 0, inputs, &stored[i * inputs]);
      const Tensor embedded = rig.blank(1, inputs);
      rig.backend.embed(matrix, rig.put(Ints{kOutputs - 1}), embedded);
      expect(rig.get(embedded) == Floats(stored.end() - inputs, stored.end()), layout.name, " as an embedding");
      const Floats x = Random(seed).normals(kRows * inputs);
      const auto run = [&](bool bf16, bool as_many) {
        const Tensor output = rig.blank(kRows, kOutputs);
        Projection projection = {&matrix, rig.put(x, inputs), output};
        projection.tiles = rig.put(std::vector<RowTile>{{0, 0, kRows}});
        projection.tile_count = 1;
        if (as_many) projection.input.rows = 1 << 20;  // so that it takes Gemm
        rig.backend.project({&projection, 1}, precision_of(bf16));
        return rig.get(output);
      };
      for (const bool bf16 : {false, true}) {
        Doubles values(stored.begin(), stored.end());
        for (double& value : values) value = bf16 ? oracle::bf16(oracle::nearest_bf16(value)) : value;
        const Floats output = run(bf16, false);
        for (int64_t i = 0; i < kRows * kOutputs; ++i) {
          expect_sum(output[i], &x[i / kOutputs * inputs], &values[i % kOutputs * inputs], 1, inputs, bf16, 0,
                     layout.name);
        }
        if (bf16) expect_same(run(true, true), output, concat(layout.name, " in a large batch"));
      }
    }
  });
}

FULMEN_TEST(each_head_takes_its_own_rows_of_a_matrix_either_way_round) {
  constexpr int64_t kHeads = 3;
  constexpr int64_t kStep = 100;
  constexpr int64_t kFirst = 60;
  constexpr int64_t kUsed = 40;
  constexpr int64_t kColumns = 160;
  on_every_backend([&](Rig& rig) {
    for (int seed = 0; seed < cases(12); ++seed) {
      Random random(seed);
      const bool transposed = seed % 2 == 1;
      const bool bf16 = seed % 5 != 4 && stops_at_bf16(rig, kFormats[seed / 2 % 3].type == WeightType::fp4);
      const int64_t rows = seed < 6 ? 2 : 30;
      const Weights weights(random, kFormats[seed / 2 % 3], kHeads * kStep, kColumns);
      Matrix matrix = {transposed ? kColumns : kUsed,
                       transposed ? kUsed : kColumns,
                       kHeads,
                       {weights.matrix},
                       kFirst,
                       kStep,
                       transposed};
      place(rig, matrix, bf16);
      const int64_t in = matrix.inputs + 8;
      const int64_t out = matrix.outputs + 3;
      const Floats x = random.normals(rows * kHeads * in);
      const Projection projection = {&matrix, rig.put(x, kHeads * in), rig.blank(rows, kHeads * out)};
      rig.backend.project({&projection, 1}, precision_of(bf16));
      const Floats result = rig.get(projection.output);
      for (int64_t i = 0; i < std::ssize(result); ++i) {
        expect(std::isnan(result[i]) == (i % out >= matrix.outputs), "seed ", seed, ": value ", i, " is ", result[i]);
        if (i % out >= matrix.outputs) continue;
        const double* own = &weights.values[(kFirst + i / out % kHeads * kStep) * kColumns];
        expect_sum(result[i], &x[i / out * in], own + i % out * (transposed ? 1 : kColumns), transposed ? kColumns : 1,
                   matrix.inputs, bf16, 0, concat("seed ", seed, ": value ", i));
      }
    }
  });
}

FULMEN_TEST(each_row_meets_its_own_experts) {
  constexpr int64_t kExperts = 5;
  constexpr int64_t kOutputs = 20;
  constexpr int64_t kInputs = 160;
  on_every_backend([&](Rig& rig) {
    for (int seed = 0; seed < cases(12); ++seed) {
      Random random(seed);
      const int64_t rows = std::array{1, 40, 150}[seed % 3];
      const bool bf16 = seed < 9 && stops_at_bf16(rig, seed >= 6);
      std::vector<Weights> experts;
      experts.reserve(kExperts);
      Matrix bank = {kOutputs, kInputs, kExperts};
      for (int i = 0; i < kExperts; ++i) {
        // The last seeds mix formats in one layer.
        bank.stored.push_back(
            experts.emplace_back(random, kFormats[seed < 8 ? seed / 3 : i], kOutputs, kInputs).matrix);
      }
      place(rig, bank, bf16);
      Ints chosen;
      for (int64_t row = 0; row < rows; ++row) {
        const bool is_padding = row > 0 && random.one_in(9);
        chosen.insert(chosen.end(), {is_padding ? -1 : 0, is_padding ? -1 : random.between(2, kExperts - 1)});
      }
      const Floats x = random.normals(rows * kInputs);
      const Floats scores(rows * kExperts, 0.25F);
      GroupByExpert groups = {rig.put(chosen), 2 * rows,       2, kExperts, rig.put(Ints(kExperts + 2, 7)),
                              rig.put(chosen), rig.put(chosen)};
      groups.tiles = rig.put(std::vector<RowTile>(groups.most_tiles(), {9, 9, 9}));
      const Projection projection = {
          &bank,        rig.blank(2 * rows, kInputs), rig.blank(2 * rows, kOutputs), nullptr, 1,
          groups.tiles, groups.most_tiles()};
      const Tensor out = rig.blank(rows, kOutputs);
      rig.backend.run(groups);
      rig.backend.run(CopyRows::gather(projection.input, rig.put(x, kInputs), groups.source_rows));
      rig.backend.project({&projection, 1}, precision_of(bf16));
      rig.backend.run(CombineExperts{{.count = kExperts, .per_token = 2, .scaling = 3},
                                     rig.put(scores, kExperts),
                                     groups.chosen,
                                     groups.pair_rows,
                                     projection.output,
                                     out});
      const Ints pair_rows = rig.get(groups.pair_rows, 2 * rows);
      const Floats outputs = rig.get(projection.output);
      Doubles sums(rows * kOutputs);
      for (int64_t i = 0; i < 2 * rows * kOutputs; ++i) {
        const int64_t pair = i / kOutputs;
        if (chosen[pair] < 0) continue;
        const float output = outputs[pair_rows[pair] * kOutputs + i % kOutputs];
        expect_sum(output, &x[pair / 2 * kInputs], &experts[chosen[pair]].values[i % kOutputs * kInputs], 1, kInputs,
                   bf16, 0, concat("seed ", seed, ": value ", i));
        sums[pair / 2 * kOutputs + i % kOutputs] += 1.5 * output;
      }
      expect_close(rig.get(out), sums, 1e-5, "the weighted sum");
    }
  });
}

FULMEN_TEST(a_batch_of_decoding_requests_never_leaves_a_product_to_a_few_blocks) {
  const auto takes_gemm = [](int32_t outputs, int64_t rows, int64_t parts = 1, int64_t multiprocessors = 132) {
    return prefers_gemm({.type = WeightType::fp8, .rows = outputs}, parts, rows, multiprocessors);
  };
  for (const int32_t outputs : {64, 256, 576, 1536}) expect(!takes_gemm(outputs, 32), outputs, " outputs of 32 rows");
  expect(!takes_gemm(24576, 8) && !takes_gemm(2048, 8, 256), "eight rows");
  expect(takes_gemm(7168, 32) && takes_gemm(576, 2048) && takes_gemm(2048, 64, 256), "large products");
  // The tests above reach it on the device of one multiprocessor.
  expect(takes_gemm(40, 70, 1, 1) && takes_gemm(20, 60, 5, 1), "the tests' products");
}

FULMEN_TEST(an_embedding_is_its_tables_row_in_each_stream) {
  on_every_backend([&](Rig& rig) {
    for (const Format& format : kFormats) {
      Random random(1);
      const Weights weights(random, format, 130, 544);
      Matrix table = {130, 544, 1, {weights.matrix}};
      place(rig, table, true);
      const Ints tokens = {129, 0, 77};
      const Tensor out = rig.blank(3, 2 * table.inputs);
      rig.backend.embed(table, rig.put(tokens), out);
      Doubles expected;
      for (int64_t i = 0; i < out.rows * out.width; ++i) {
        expected.push_back(weights.values[tokens[i / out.width] * table.inputs + i % table.inputs]);
      }
      expect_close(rig.get(out), expected, 0, "the embedding");
    }
  });
}

FULMEN_TEST(a_nan_among_fp8_weights_shows) {
  on_every_backend([&](Rig& rig) {
    Random random(1);
    Weights weights(random, kFormats[1], 20, 256);
    weights.codes[7 * 256 + 200] = std::byte{0xFF};
    Matrix matrix = {20, 256, 1, {weights.matrix}};
    place(rig, matrix, true);
    const Projection projection = {&matrix, rig.put(random.normals(256), 256), rig.blank(1, 20)};
    rig.backend.project({&projection, 1}, InputPrecision::make_bf16);
    expect(std::isnan(rig.get(projection.output)[7]), "the output is a number");
  });
}

}  // namespace
}  // namespace fulmen::test
