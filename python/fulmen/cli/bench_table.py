"""The results of `fulmen bench` as tables."""

from __future__ import annotations

import itertools
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

_HEADINGS = {
    "select": "select, top-k included: {heads} heads x {dim}, k = {k}",
    "attention": "sparse latent attention: {heads} heads x (512 + 64), k = {k}",
    "weights": "a product with a 2,048 x 7,168 matrix of weights",
}


def _cells(result: dict[str, Any]) -> dict[str, str]:
    cells = {"path": result["isa"], "dtype": result["dtype"]}
    if result["kernel"] == "select":
        cells["case"] = " ".join(word for word in (result["scores"], result["layout"]) if word != "plain")
    else:
        cells["activations"] = "bf16" if result["bf16"] else "fp32"
    if "keys" in result:
        cells["rows x keys"] = f"{result['rows']} x {result['keys']:,}"
    else:
        cells["rows"] = str(result["rows"])
    cells |= {
        "ms": f"{result['milliseconds']:.{3 if result['milliseconds'] < 1 else 2}f}",
        "peak\nGOP/s": f"{result['peak_gops']:.0f}",
        "share": f"{result['share_of_peak']:.0%}",
        "read\nGB/s": f"{result['bandwidth']:.0f}",
        "share ": f"{result['share_of_bandwidth']:.0%}",
    }
    if result["kernel"] == "select":
        cells["top-k"] = f"{max(result['top_k_share'], 0):.0%}"
        cells["scratch\nMiB"] = f"{result['scratch_bytes_per_thread'] / 2**20:.1f}"
    return cells


def _arithmetic(result: dict[str, Any]) -> str:
    if result["kernel"] == "select":
        return f"{result['dtype']} keys"
    return "bf16 activations" if result["bf16"] else "fp32 activations"


def print_tables(cpu: str, results: list[dict[str, Any]]) -> None:
    console = Console(highlight=False, markup=False, width=110)
    console.print(f"{cpu}, {results[0]['threads']} threads")
    for kernel, group in itertools.groupby(results, lambda result: result["kernel"]):
        members = list(group)
        console.print(_HEADINGS[kernel].format_map(members[0]))
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for title in _cells(members[0]):
            table.add_column(
                title, justify="left" if title in ("path", "dtype", "case", "activations") else "right", no_wrap=True
            )
        for result in members:
            table.add_row(*_cells(result).values())
        console.print(table)
    for line in dict.fromkeys(
        f"{r['isa']}: the peak for {_arithmetic(r)} is a register-only loop of {r['peak_instruction']}."
        for r in results
    ):
        console.print(line)
    console.print("Medians of interleaved rounds. The read rate is that of a bare loop over the kernel's own data.")
    if results[0]["kernel"] == "select":
        console.print(
            "Scratch is per thread. A row that sees no more than k keys is not scored, and adds to no share of peak."
        )
