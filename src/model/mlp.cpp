#include "model/mlp.h"

#include "kernels/table.h"

namespace fulmen {

Mlp::Mlp(Checkpoint& checkpoint, const std::string& module, int64_t hidden, int64_t width, bool has_bias)
    : gate_(checkpoint, module + ".gate_proj", width, hidden, has_bias),
      up_(checkpoint, module + ".up_proj", width, hidden, has_bias),
      down_(checkpoint, module + ".down_proj", hidden, width, has_bias) {}

void Mlp::forward(Pass& pass, const Rope& /*rope*/, const Rows& x, const Rows& out) const {
  const Job job = {this, x, out};
  run(pass, {&job, 1});
}

void Mlp::run(const Pass& pass, std::span<const Job> jobs) {
  const Workspace::Scope scope(pass.workspace);
  int64_t rows = 0;
  for (const Job& job : jobs) rows += job.input.count;
  const int64_t width = jobs[0].mlp->gate_.weight.rows;
  const Rows gate = pass.workspace.rows(rows, width);
  const Rows up = pass.workspace.rows(rows, width);
  std::vector<Projection> widening;
  std::vector<Projection> narrowing;
  int64_t first = 0;
  for (const auto& [mlp, input, output] : jobs) {
    widening.push_back({&mlp->gate_, input, gate.rows(first, input.count)});
    widening.push_back({&mlp->up_, input, up.rows(first, input.count)});
    narrowing.push_back({&mlp->down_, gate.rows(first, input.count), output});
    first += input.count;
  }
  project(pass, widening);
  pass.for_each_row(
      gate, [&](int64_t row) { pass.context.kernels().model->swiglu(gate[row].data(), up[row].data(), width); });
  pass.narrow(gate);
  project(pass, narrowing);
}

}  // namespace fulmen
