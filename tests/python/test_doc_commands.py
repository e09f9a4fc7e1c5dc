"""Runs the manual's shell examples as they are written, in a folder where each model's name is a tiny stand-in."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest
from published import CONFIGS
from support import GLM, copy_model
from test_docs import PAGES, ROOT, blocks

# Why a command is not run here.
ELSEWHERE = {
    r"make |source |cmake |export PKG|cc |build/|\.venv/": "the make targets of CI do the same",
    r"mpirun |srun ": "it names a cluster's hosts; test_pipeline.py runs ranks on this one",
    r"(?!fulmen plan).*--device cuda": "it needs a GPU",
}
SHORTER = {"fulmen bench": " --seconds 0.05 --keys 4096", "fulmen compare": " --tokens 1100 --dtypes fp8"}


def commands(page):
    lines = (line for code in blocks(page, "sh") for line in code.replace("\\\n", "").splitlines())
    bare = (re.sub(r" +# .*", "", line) for line in lines if line)
    return [line for line in bare if not any(re.match(pattern, line) for pattern in ELSEWHERE)]


@pytest.fixture
def folder(tmp_path):
    small, large = tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "deepseek-ai/DeepSeek-V3.2"
    small.parent.mkdir()
    copy_model(GLM, small)
    large.mkdir(parents=True)
    (large / "config.json").write_text(json.dumps(CONFIGS["V3.2"]))
    (tmp_path / "LICENSE").write_text("The contract was signed by the harbour master. " * 30)
    (tmp_path / "settings.yaml").write_text(*blocks(ROOT / "docs" / "settings.md", "yaml"))
    (tmp_path / "my_engine.py").write_text("from fulmen import top_k")
    return tmp_path


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_shell_examples_run(page, folder):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "HF_HUB_OFFLINE": "1", "no_proxy": "*"}
    options = {"shell": True, "cwd": folder, "env": environment, "text": True, "stdout": subprocess.PIPE}
    address = None
    with ExitStack() as servers:
        for line in commands(page):
            line += "".join(flags for start, flags in SHORTER.items() if line.startswith(start))
            command = re.sub("^fulmen", f"exec {shlex.quote(sys.executable)} -m fulmen", line)
            command = command.replace(" --indexer bundled", "")  # the stand-in has an indexer of its own
            if line.startswith("fulmen serve"):
                server = servers.enter_context(subprocess.Popen(command + " --port 0", **options))
                servers.callback(server.terminate)
                address = re.fullmatch(r"Serving on http://(.*)\n", server.stdout.readline())[1]
            elif line.startswith("curl"):
                if shutil.which("curl") is None:
                    pytest.skip("needs curl")
                command = command.replace("localhost:30000", address) + " --fail --silent"
                assert "completion_tokens" in subprocess.run(command, **options, check=True, timeout=300).stdout
            else:
                subprocess.run(command, **options, check=True, timeout=300)
