"""One fixture from start to finish: weights, files, reference run."""

import tempfile
from pathlib import Path

import torch
import transformers

from .aliases import Json
from .configs import Fixture
from .files import write_json, write_model, write_tokenizer
from .quantisation import quantise
from .reference import find_sequence, load_model, write_reference
from .shapes import published_shapes
from .weights import generator, random_tensor


def build(name: str, fixture: Fixture, directory: Path, seed: int) -> Json:
    config = fixture.config
    quantised = "quantization_config" in config
    weights = {
        key: random_tensor(key, shape, config, generator(seed, f"{name}/{key}"))
        for key, shape in published_shapes(config, with_mtp=quantised).items()
    }
    directory.mkdir(parents=True, exist_ok=True)
    write_tokenizer(directory, fixture)
    with tempfile.TemporaryDirectory() as scratch:
        source = directory
        if quantised:
            # The reference comes from a dequantised copy without the multi-token-prediction layer.
            stored, exact = quantise(weights, config, generator(seed, f"{name}/scales"))
            write_model(directory, config, stored, shards=2)
            source = Path(scratch)
            plain = {key: value for key, value in config.items() if key != "quantization_config"}
            write_model(source, plain, {key: exact[key] for key in published_shapes(config, with_mtp=False)})
        else:
            write_model(directory, config, weights)
        model = load_model(source, config)
        ids = find_sequence(model, fixture, generator(seed, f"{name}/prompt"))
        summary = write_reference(directory, model, fixture, ids)
    summary |= {"seed": seed, "torch": torch.__version__, "transformers": transformers.__version__}
    write_json(directory / "reference.json", summary)
    return summary
