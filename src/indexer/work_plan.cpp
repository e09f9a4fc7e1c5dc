#include "indexer/work_plan.h"

#include <algorithm>

namespace fulmen {
namespace {

int64_t work(const SelectTask& task) { return task.rows * (task.end - task.begin); }

std::vector<SelectTask> group_rows(const WorkShape& shape, FunctionRef<bool(int64_t, int64_t)> same_keys) {
  const auto rows = std::ssize(shape.ends);
  // Four rows already share most of the cost of packing a panel.
  const int64_t most = std::min(shape.most_rows, std::max<int64_t>(ceil_div(rows, shape.threads), 4));
  std::vector<SelectTask> groups;
  for (int64_t row = 0; row < rows; ++row) {
    bool joins = !groups.empty() && groups.back().rows < most;
    for (int64_t back = 1; joins && back <= groups.back().rows; ++back) joins = same_keys(row - back, row);
    if (!joins) groups.push_back({row, 0, shape.begin, shape.begin, -1});
    ++groups.back().rows;
    groups.back().end = std::max<int64_t>(groups.back().end, shape.ends[row]);
  }
  return groups;
}

}  // namespace

WorkPlan::WorkPlan(const WorkShape& shape, FunctionRef<bool(int64_t, int64_t)> same_keys) {
  const std::vector<SelectTask> groups = group_rows(shape, same_keys);
  int64_t total = 0;
  for (const SelectTask& group : groups) total += work(group);
  // Each part repeats the query's packing and a top-k, so there are only as many as an even load needs.
  const int64_t shares = shape.threads == 1 ? 1 : int64_t{shape.threads} * (groups.size() == 1 ? 1 : 2);
  const int64_t share = std::max<int64_t>(ceil_div(total, shares), 1);
  for (const SelectTask& group : groups) {
    most_rows = std::max(most_rows, group.rows);
    const int64_t units = group.end - group.begin;
    const int64_t parts = std::min(ceil_div(work(group), share), units / shape.least_units);
    if (parts <= 1) {
      tasks.push_back(group);
      continue;
    }
    for (int64_t row = 0; row < group.rows; ++row) {
      merges.push_back({group.first_row + row, partials + row, group.rows, parts});
    }
    for (int64_t part = 0; part < parts; ++part, partials += group.rows) {
      tasks.push_back({group.first_row, group.rows, group.begin + units * part / parts,
                       group.begin + units * (part + 1) / parts, partials});
    }
  }
  std::stable_sort(tasks.begin(), tasks.end(),
                   [](const SelectTask& a, const SelectTask& b) { return work(a) > work(b); });
}

}  // namespace fulmen
