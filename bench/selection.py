"""Which benchmarks the default run takes, so that it ends within ten minutes on two cores. `--long` takes all."""

from bench.contenders import BASELINE, DROP_IN, FORMATS, LOW_MEMORY


def is_slow(name):
    return name in (*LOW_MEMORY[2:], "torch 32/16", "torch 24/8")


def is_default(test, given):
    """`given`: the test's parameters."""
    name, parameters = given.get("name", ""), given.get("parameters")
    engine, _, mode = name.partition(" ")
    is_fast = engine in ("numba", "triton")
    is_typical = mode in ("fp16", "bf16-master") and (is_fast or engine == "torch-fused")
    if name.startswith("torchao") or "compile" in name or "DeepSpeed" in name:  # They take minutes to compile.
        return False
    if (mode or given.get("mode")) in ("32/32", "16/16"):  # Few runs would choose these.
        return False
    if engine == "torch" and mode in FORMATS:  # Compact storage in plain operations.
        return False
    if test == "test_update_stage":
        if parameters == "gpt2":
            return is_fast and (is_typical or mode in ("32/16/16", "24/8/8"))
        if parameters == "large":
            return engine != "torch-fused" or is_typical
        if mode.count("/") == 2:  # Small tensors keep fp32 sums.
            return False
        return is_fast or is_typical or "fused AdamW" in name or name in ("foreach masters", "plain bf16 AdamW")
    if test == "test_window":
        if is_fast and mode in FORMATS and parameters == "large":
            return given["micro_batches"] > 1
        if is_fast:
            return parameters != "gpt2" and (
                is_typical or (mode in ("fp32", "fp16-master", "32/16") and parameters != "large")
            )
        return parameters in ("many", "tiny") and given["micro_batches"] > 1 and (is_typical or "foreach" in name)
    if test.startswith("test_other_"):  # Muon's products take minutes.
        return given["kind"] != "Muon"
    if test == "test_drop_in":
        return parameters in ("large", "many")
    if test == "test_option":
        return parameters == "large"
    if test == "test_memory":
        return name in (BASELINE, DROP_IN, *LOW_MEMORY) or (is_fast and mode in ("bf16-master", *FORMATS))
    if test == "test_training_step":
        return given["engine"] == "auto" and given["mode"] in ("fp32", "bf16-master", "24/8/8")
    if test == "test_two_ranks":
        return given == {"engine": "auto", "micro_batches": 4}
    return test != "test_first_update" or (is_fast and mode == "fp16") or not is_fast
