"""Wraps the methods of vLLM's worker that replace, discard or save the weights of a running model.

vLLM has no hook for these. A worker whose model is not a Brevitas one passes straight through.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.distributed import get_pp_group, get_tp_group
from vllm.utils.import_utils import resolve_obj_by_qualname

from ...checkpoint.schema import METHOD
from ...errors import RefusedError
from ...refusals import REFUSALS
from ...utils.patching import set_attributes
from ...vllm_compat import Feature, is_available, obstacle
from ...vllm_compat.contracts.running import READ_PARAMETERS, RELOAD_WEIGHTS, SLEEP
from ..ranks import of_each_rank
from .engine_features import check_load_format
from .reloading import Reload


class _RefusesSteps:
    """Takes the place of a model runner's `execute_model` while the weights are invalid."""

    def __init__(self, execute_model: Callable[..., Any], error: RefusedError) -> None:
        self.execute_model, self._error = execute_model, error

    def __call__(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        if scheduler_output.total_num_scheduled_tokens and not kwargs.get("dummy_run"):
            raise self._error
        return self.execute_model(scheduler_output, *args, **kwargs)


def _allow_steps(runner: Any) -> None:
    if isinstance(runner.execute_model, _RefusesSteps):
        set_attributes(runner, execute_model=runner.execute_model.execute_model)


def _refuse_steps(worker: Any, why: str) -> None:
    """A hook on the model would not do, since a CUDA graph runs without it."""
    _allow_steps(runner := worker.model_runner)
    error = REFUSALS["invalid-weights"].error(worker.model_config.model, why=why)
    set_attributes(runner, execute_model=_RefusesSteps(runner.execute_model, error))


def _of_all_ranks(value: Any) -> list[Any]:
    values = [value]
    for group in get_tp_group(), get_pp_group():
        values = [each for own in of_each_rank(values, group) for each in own]
    return values


def _raise_once(worker: Any, error: Exception) -> None:
    """Call this on all ranks. The last one raises the error.

    vLLM's executor stops reading the ranks' answers at the first error. It would take any later
    rank's error for the answer to the next call.
    """
    is_alone = worker.parallel_config.distributed_executor_backend == "external_launcher"
    if is_alone or (get_tp_group().is_last_rank and get_pp_group().is_last_rank):
        raise error


def _reload_weights(
    worker: Any,
    unwrapped: Callable[..., None],
    weights_iterator: Any = None,
    weights_path: str | None = None,
    is_checkpoint_format: bool = True,
) -> None:
    config, error = worker.vllm_config, None
    model = config.model_config
    reload = Reload(worker.get_model(), config.quant_config.checkpoint, model.dtype)
    served = model.model, model.revision
    path, revision = (weights_path, None) if weights_path else served
    try:
        if weights_iterator is not None or not is_checkpoint_format:
            raise REFUSALS["reload-tensors"].error("reload_weights")
        check_load_format(config.load_config)
        reload.run(path, revision, partial(unwrapped, weights_path=weights_path))
    except Exception as own:
        error = own
    # A fault may lie in one rank's part of a tensor, and no rank may serve without the others.
    messages, has_begun = zip(*_of_all_ranks((error and str(error), reload.has_begun)), strict=True)
    failures = [message for message in messages if message is not None]
    if not failures:
        _allow_steps(worker.model_runner)
        return
    # vLLM has noted the new path by now. A reload without a path must find the last good one.
    set_attributes(model, model=served[0], revision=served[1])
    if any(has_begun):
        _refuse_steps(worker, "a reload failed after it had begun to replace them")
    _raise_once(worker, error or RefusedError(failures[0]))


def _reload_or_refuse(worker: Any, *args: Any, **kwargs: Any) -> None:
    if problem := obstacle(Feature.RELOADING):
        _raise_once(worker, Feature.RELOADING.refusal(problem))
    else:
        _reload_weights(worker, *args, **kwargs)


def _sleep(worker: Any, unwrapped: Callable[..., None], level: int = 1) -> None:
    """Level 2 discards the float parameters, and vLLM would run on whatever is there on waking."""
    if level == 2:
        _refuse_steps(worker, "sleep level 2 has discarded them")
    unwrapped(level=level)


def _refuse(worker: Any, unwrapped: Any, *args: Any, **kwargs: Any) -> None:
    _raise_once(worker, REFUSALS["parameters-only"].error(unwrapped.__name__))


def _only_for_brevitas(wrapper: Callable[..., None]) -> Callable[..., Any]:
    def call(method: Any, worker: Any, *args: Any, **kwargs: Any) -> Any:
        if worker.model_config.quantization != METHOD:
            return method(worker, *args, **kwargs)
        return wrapper(worker, method.__get__(worker), *args, **kwargs)

    return call


_WRAPPERS = {
    RELOAD_WEIGHTS: _only_for_brevitas(_reload_or_refuse),
    SLEEP: _only_for_brevitas(_sleep),
    **dict.fromkeys(READ_PARAMETERS, _only_for_brevitas(_refuse)),
}


def wrap_worker_methods(worker_cls: str) -> None:
    kind = resolve_obj_by_qualname(worker_cls)
    # If vLLM has renamed one of these methods, there is nothing here in which to refuse it.
    for feature in Feature.RELOADING, Feature.SAVING_CHECK:
        is_available(feature)
    for contract, wrapper in _WRAPPERS.items():
        if hasattr(kind, contract.name):  # A vendor's worker need not have them all.
            contract.wrap(wrapper, kind)
