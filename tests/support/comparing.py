"""Compares an engine with a reference, on the tests' shared engines."""

from brevitas_vllm.checkpoint.reader import Checkpoint
from brevitas_vllm.exporting.live.quant_model import QuantModel
from brevitas_vllm.exporting.live.reference import live_reference
from brevitas_vllm.lockstep.references.adapter_loading import check_folder, with_adapters
from brevitas_vllm.lockstep.references.reference import rebuilt_reference
from brevitas_vllm.verification.run import run_lockstep
from brevitas_vllm.verification.setup import Setup


def compared(engines, model, folder, fault=None, environment=None):
    arguments = {"kv_cache_memory_bytes": 1 << 26}
    if fault:
        arguments["worker_extension_cls"] = "tests.support." + (
            fault if "." in fault else f"faults.{fault}"
        )
    reference = live_reference(QuantModel(model), Checkpoint(folder))
    outcome = run_lockstep(
        engines, reference, Setup(folder, 2, engine_args=arguments, environment=environment or {})
    )
    assert outcome.findings
    return outcome.findings


def failures(*arguments, **options):
    return [finding for finding in compared(*arguments, **options) if not finding.ok]


def verified(engines, folder, tp=2):
    """As `verify` does it, on the tests' shared engines."""
    arguments = {"kv_cache_memory_bytes": 1 << 26}
    reference = rebuilt_reference(Checkpoint(folder))
    return run_lockstep(engines, reference, Setup(folder, tp, engine_args=arguments)).report()


def with_adapter_folders(reference, *folders):
    return with_adapters(reference, [check_folder(folder) for folder in folders])
