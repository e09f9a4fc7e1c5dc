"""indexer_kv_dtype, and its deprecated spelling."""

import logging
import pickle
import warnings

import pytest
from published import config_file
from support import V32, indexer, load, refused

import fulmen
from fulmen import AttentionConfig

DTYPES = ["bf16", "fp8", "int8", "mxfp4", "nvfp4", "fp32"]
DEFAULTS = {"V3.2": "fp8", "GLM-5": "fp8", "V4-Flash": "fp8", "M3": "bf16"}


def deprecated():
    return pytest.warns(DeprecationWarning, match="use_fp4_indexer_cache is deprecated.*indexer_kv_dtype")


def resolutions(name, **config):
    """By the class, and by the planner from a dict and from the class."""
    plans = (fulmen.plan(config_file(name), attention_config=given) for given in (config, AttentionConfig(**config)))
    by_class = AttentionConfig(**config).resolve_indexer_kv_dtype(DEFAULTS[name])
    return {by_class, *(plan["indexer_kv_dtype"] for plan in plans)}


@pytest.mark.parametrize("name", DEFAULTS)
@pytest.mark.parametrize("dtype", ["auto", *DTYPES])
def test_the_table_of_resolutions(name, dtype):
    expected = {DEFAULTS[name] if dtype == "auto" else dtype}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert resolutions(name, indexer_kv_dtype=dtype) == expected
        assert resolutions(name, indexer_kv_dtype=dtype, use_fp4_indexer_cache=None) == expected
    with deprecated():
        assert resolutions(name, indexer_kv_dtype=dtype, use_fp4_indexer_cache=False) == expected
    if dtype in ("auto", "mxfp4"):
        with deprecated():
            assert resolutions(name, indexer_kv_dtype=dtype, use_fp4_indexer_cache=True) == {"mxfp4"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("dtype", ["bf16", "fp8", "int8", "nvfp4", "fp32"])
def test_a_contradiction_names_both_settings_at_construction(dtype, llama):
    config = {"indexer_kv_dtype": dtype, "use_fp4_indexer_cache": True}
    for construct in (
        lambda: AttentionConfig(**config),
        lambda: fulmen.Engine(V32, attention_config=config),
        lambda: fulmen.Engine(llama, attention_config=config),
        lambda: fulmen.plan(config_file("M3"), attention_config=config),
    ):
        with refused("use_fp4_indexer_cache", "indexer_kv_dtype", dtype):
            construct()


def test_the_spellings_of_one_choice_hash_alike():
    with deprecated():
        pairs = [
            (AttentionConfig(use_fp4_indexer_cache=True), AttentionConfig("mxfp4")),
            (AttentionConfig("mxfp4", True), AttentionConfig("MXFP4")),
            (AttentionConfig(use_fp4_indexer_cache=False), AttentionConfig()),
            (AttentionConfig("bfloat16"), AttentionConfig("bf16")),
        ]
    for one, other in pairs:
        assert (one.compute_hash(), hash(one), one) == (other.compute_hash(), hash(other), other)
        assert pickle.loads(pickle.dumps(one)) == other
    assert len({AttentionConfig(dtype).compute_hash() for dtype in ["auto", *DTYPES]}) == 7


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"indexer_kv_dtype": "mxfp8"}, ["'mxfp8'", "did you mean 'mxfp4'"]),
        ({"indexer_kv_dtype": "int4"}, ["auto, bf16, fp8, int8, mxfp4, nvfp4, fp32"]),
        ({"indexer_kv_dtype": ""}, ["indexer_kv_dtype ''"]),
        ({"indexer_k_dtype": "fp8"}, ["did you mean 'attention_config.indexer_kv_dtype'"]),
        ({"use_fp4_indexer_cache": "maybe"}, ["use_fp4_indexer_cache", "true, false"]),
    ],
)
def test_a_mistake_is_never_a_fallback(config, words):
    for construct in (lambda: AttentionConfig(**config), lambda: fulmen.Engine(V32, attention_config=config)):
        with refused(*words):
            construct()


@pytest.mark.parametrize("dtype", ["auto", *DTYPES])
def test_the_log_states_the_dtype_in_use(dtype, caplog):
    with caplog.at_level(logging.INFO, "fulmen"):
        engine = load(V32, kv_cache_dtype="fp8", attention_config=AttentionConfig(dtype))
    used = "fp8" if dtype == "auto" else dtype
    assert f"{used} indexer cache, fp8 attention cache" in caplog.text
    assert engine.info.indexer_kv_dtype == engine.plan["indexer_kv_dtype"] == used


def test_an_engine_warns_of_the_old_spelling_at_its_callers_line(caplog):
    with deprecated() as caught:
        engine = fulmen.Engine(V32, attention_config={"use_fp4_indexer_cache": True})
    assert (engine.info.indexer_kv_dtype, [warning.filename for warning in caught]) == ("mxfp4", [__file__])
    assert caplog.text.count("deprecated") == 1


def test_a_dtype_for_a_model_without_an_indexer_is_warned_about(llama, caplog):
    fulmen.Engine(llama)
    assert caplog.text == ""
    fulmen.Engine(llama, index_topk=16, **indexer("mxfp4"))
    assert ["will not be faster" in message for message in caplog.messages] == [True]
    fulmen.Engine(llama, **indexer("mxfp4"))
    assert "indexer_kv_dtype does nothing" in caplog.text
