"""Runs OpenAI's Agents SDK, unchanged, through a task that only a tool can solve: over both APIs, whole and streamed.

python -m bench.agent_task [--model M] [flags of fulmen serve]
"""

from __future__ import annotations

import argparse
import asyncio
import sys
import time

import agents
from openai import AsyncOpenAI

from bench.serve_throughput import served

STOCK = {"bolts": 4217, "washers": 938}


def count_stock(item: str) -> str:
    """Looks up how many of an item are in the warehouse.

    Args:
        item: The name of the item.
    """
    return f"There are {STOCK.get(item.lower().removesuffix('s') + 's', 0)} {item} in the warehouse."


async def solve(model: agents.Model, item: str, *, streams: bool) -> bool:
    settings = agents.ModelSettings(temperature=0, max_tokens=120, include_usage=True)
    agent = agents.Agent(name="Clerk", model=model, model_settings=settings, tools=[agents.function_tool(count_stock)])
    question, began = f"How many {item} are in the warehouse?", time.monotonic()
    if streams:
        streamed = agents.Runner.run_streamed(agent, question, max_turns=4)
        async for _ in streamed.stream_events():
            pass
    result = streamed if streams else await agents.Runner.run(agent, question, max_turns=4)
    calls = sum(item.type == "tool_call_item" for item in result.new_items)
    usage, seconds = result.raw_responses[-1].usage, time.monotonic() - began
    print(
        f"{type(model).__name__}, {'streamed' if streams else 'whole'}: {calls} calls in {seconds:.0f} s; "
        f"the last turn had {usage.input_tokens_details.cached_tokens} of {usage.input_tokens} tokens cached\n"
        f"  {result.final_output!r}",
        flush=True,
    )
    return calls > 0 and str(STOCK[item]) in result.final_output.replace(",", "")


async def solve_all(address: str) -> bool:
    async with AsyncOpenAI(base_url=f"http://{address}/v1", api_key="unused", max_retries=0) as client:
        models = (agents.OpenAIChatCompletionsModel("any", client), agents.OpenAIResponsesModel("any", client))
        tasks = (("bolts", False), ("washers", True))
        solved = [await solve(model, item, streams=streams) for model in models for item, streams in tasks]
    return all(solved)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    arguments, flags = parser.parse_known_args()
    agents.set_tracing_disabled(True)  # or it would upload each run to OpenAI
    with served(arguments.model, ["--context-length", "2048", "--max-total-tokens", "4096", *flags]) as address:
        if not asyncio.run(solve_all(address)):
            sys.exit("the agent did not solve every task")


if __name__ == "__main__":
    main()
