"""Which benchmarks the default run takes, so that it ends within ten minutes on two cores. `--long` takes all."""

from bench.contenders import BASELINE, FORMATS, LOW_MEMORY


def is_slow(name):
    return name in (*LOW_MEMORY[2:], "torch 32/16", "torch 24/8")


def is_default(test, given):
    """`given`: the test's parameters."""
    name, parameters = given.get("name", ""), given.get("parameters")
    engine, _, mode = name.partition(" ")
    is_fast = engine in ("numba", "triton")
    is_typical = mode in ("fp16", "bf16-master") and (is_fast or engine == "torch-fused")
    if test == "test_update_stage":
        if parameters == "gpt2":
            return is_typical or (is_fast and mode in FORMATS)
        is_a_repeat = engine == "torch-fused" and not is_typical
        return not is_a_repeat and "compile" not in name and (parameters == "large" or not is_slow(name))
    if test == "test_window":
        is_wanted = is_typical or name == "foreach masters" or (is_fast and mode in ("fp32", "fp16-master", "32/16"))
        return parameters != "gpt2" and is_wanted and (given["micro_batches"] > 1 or is_fast)
    if test == "test_option":
        return parameters in ("large", "many")
    if test == "test_memory":
        others = BASELINE, "torch 32/16", "torch-fused bf16-master", *LOW_MEMORY
        return name in others or (is_fast and mode in ("bf16-master", *FORMATS))
    if test == "test_training_step":
        return given["engine"] == "auto" and given["mode"] in ("fp32", "bf16-master", "32/16")
    if test == "test_two_ranks":
        return given["engine"] == "auto"
    return test != "test_first_update" or mode != "fp16-master"
