#include <gtest/gtest.h>

#include <cmath>
#include <map>
#include <set>

#include "check/judge.h"
#include "check/kernel_check.h"
#include "check/shrink.h"
#include "check/suites.h"
#include "formats/numbers.h"

namespace fulmen::check {
namespace {

const KernelSet& good() { return choose_kernels("portable"); }

/// The portable path with one small fault in each kind of kernel.
const KernelSet& planted() {
  static SelectOps select = *good().select;
  static ModelOps model = *good().model;
  static KernelSet set = good();
  select.round_head = [](KeyDtype dtype, const float* head, int dim, float* rounded) {
    const float largest = good().select->round_head(dtype, head, dim, rounded);
    if (dtype == KeyDtype::mxfp4) std::swap(rounded[0], rounded[1]);
    return largest;
  };
  model.attend.block = [](AttentionState& state, const KvBlock& block, const KvBlock& next) {
    good().model->attend.block(state, block, next);
    if (block.format.dtype == KvDtype::fp8_ds_v4) state.mass[0] *= 1.001F;
  };
  model.matmul_transposed = [](const MatmulTask& task) {
    good().model->matmul_transposed(task);
    if (task.weights->type == WeightType::fp16) task.output[0] *= 1.0001F;
  };
  model.swiglu = [](float* gate, const float* up, int64_t count) { good().model->swiglu(gate, up, count / 4 * 4); };
  set.select = &select;
  set.model = &model;
  return set;
}

/// Loses the last candidate of a panel, and rounds the defined scores.
const KernelSet& careless() {
  static SelectOps select = *good().select;
  static KernelSet set = good();
  select.admit = [](Candidates& to, const float* low, const float* high, const int32_t* position, int count,
                    float threshold) {
    good().select->admit(to, low, high, position, std::min(count, kPanelKeys - 1), threshold);
  };
  select.exact_scores = [](const double* query, const float* weights, int heads, int dim, bool relu, const double* keys,
                           int count, double* scores) {
    good().select->exact_scores(query, weights, heads, dim, relu, keys, count, scores);
    for (int i = 0; i < count; ++i) scores[i] = from_bf16(to_bf16(static_cast<float>(scores[i])));
  };
  set.select = &select;
  return set;
}

const KernelSet& absent() { throw std::logic_error("a path that cannot run was loaded"); }

TEST(KernelCheck, FailsExactlyThePlantedKernelsAndNeverPassesAnAbsentPath) {
  const KernelTableRow paths[] = {{"planted", true, planted}, {"careless", true, careless}, {"absent", false, absent}};
  std::map<std::string_view, std::set<std::string>> failed;
  for (const KernelResult& result : check_kernels(paths, 0, [] {})) {
    EXPECT_EQ(result.status == "not run", result.path == "absent");
    EXPECT_EQ(result.trials == 0, result.path == "absent");
    EXPECT_EQ(result.status == "fail", !result.mismatch.empty());
    if (result.status == "fail") failed[result.path].insert(result.kernel + " " + result.dtype);
  }
  failed["planted"].erase("scores mxfp4");  // whether it rounds by the path's code is the indexer's choice
  EXPECT_EQ(failed["planted"],
            (std::set<std::string>{"select mxfp4", "select_blocks mxfp4", "quantise mxfp4", "attention fp8_ds_v4",
                                   "attention_bf16 fp8_ds_v4", "matmul fp16", "matmul_bf16 fp16", "swiglu fp32"}));
  for (const char* kernel : {"top_k fp32", "select fp8", "select bf16", "scores nvfp4"}) {
    EXPECT_TRUE(failed["careless"].contains(kernel)) << kernel;
  }
}

std::string_view finding(const Floats& scores, int32_t length, const Ints& selected, Allowance allowance = {}) {
  const Case input = {"case", std::ssize(selected), std::ssize(scores), {length}, scores};
  return name_of(RowJudge(input, 0, allowance).judge(selected).finding);
}

TEST(Judge, TellsAlternativesFromFaults) {
  const Floats scores = {5, 9, 5, kNan, 4.99F, 100};
  EXPECT_EQ(finding(scores, 5, {0, 1}), "exact");
  EXPECT_EQ(finding(scores, 5, {1, 0}), "order");
  EXPECT_EQ(finding(scores, 5, {1, 2}), "ties");
  EXPECT_EQ(finding(scores, 5, {0, 2}), "worse_score");
  EXPECT_EQ(finding(scores, 5, {1, 5}), "not_visible");
  EXPECT_EQ(finding(scores, 1, {0, -2}), "not_visible");
  EXPECT_EQ(finding(scores, -1, {0, -1}), "not_visible");
  EXPECT_EQ(finding(scores, 5, {1, 1}), "repeated");
  EXPECT_EQ(finding(scores, 5, {1, 3}), "nan_selected");
  EXPECT_EQ(finding(scores, 5, {1, -1}), "too_few");
  EXPECT_EQ(finding({-kInfinity, 5}, 2, {1, -1}), "too_few");
  EXPECT_EQ(finding({-0.0F, 0.0F}, 2, {1}), "ties");
}

TEST(Judge, AllowsWhatIsStatedAndNoMore) {
  const Floats scores = {5, 9, 5, kNan, 4.99F};
  EXPECT_EQ(finding(scores, 5, {1, 4}, {.precision = 0.0011}), "precision");
  EXPECT_EQ(finding(scores, 5, {1, 4}, {.precision = 0.0009}), "worse_score");
  EXPECT_EQ(finding({kInfinity, 1e30F}, 2, {1}, {.precision = 0.5}), "worse_score");
  EXPECT_EQ(finding(scores, 5, {1, 3}, {.nan = NanRank::highest}), "nan_rank");
  EXPECT_EQ(finding(scores, 5, {3, 4}, {.nan = NanRank::highest}), "worse_score");
  EXPECT_EQ(finding(scores, 5, {1, 3}, {.nan = NanRank::lowest}), "worse_score");
  EXPECT_EQ(finding(scores, 4, {0, 1, 2, 3}, {.nan = NanRank::lowest}), "nan_rank");
}

TEST(Shrink, KeepsOnlyWhatTheFailureNeeds) {
  Case input = {"case", 50, 1000, {1000, 700, 1000}, Random(1).normals(3000)};
  input.scores[1123] = kNan;
  input.scores[1900] = kInfinity;
  const auto fails = [](const Case& candidate) {
    const auto& scores = candidate.scores;
    return candidate.k >= 3 && std::count(scores.begin(), scores.end(), kInfinity) > 0 &&
           std::any_of(scores.begin(), scores.end(), [](float score) { return std::isnan(score); });
  };
  const Case smallest = shrink(input, {}, fails);
  EXPECT_EQ(smallest.k, 3);
  EXPECT_EQ(smallest.columns, 2);
  EXPECT_EQ(smallest.lengths, Ints{1});
  EXPECT_EQ(shrink(input, {.k = 50}, fails).k, 50);
}

TEST(Shrink, KeepsASelectCaseWhole) {
  const Case input = select_suite(KeyDtype::nvfp4, {.k = 2, .heads = 3, .page_size = 5}, 0)[0];
  const Case smallest = shrink(input, {}, [](const Case& candidate) {
    fill_pool(candidate);
    return RowJudge(candidate, candidate.rows() - 1, {}).expected().back() >= 0 && candidate.columns > 6;
  });
  EXPECT_EQ(smallest.size(), (7 + 1) * kDim);
  EXPECT_EQ(smallest.indexer.value_or(Indexer{}).page_table, (Ints{0, 1}));
}

}  // namespace
}  // namespace fulmen::check
