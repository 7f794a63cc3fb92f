"""The declarations themselves, and the lint that keeps the code to them."""

import ast
from collections import Counter
from types import SimpleNamespace

import pytest

from brevitas_vllm import RefusedError
from brevitas_vllm.utils.patching import replaced_attributes, set_attributes
from brevitas_vllm.vllm_compat import Feature, contract, needs
from brevitas_vllm.vllm_compat.contracts import CONTRACTS
from brevitas_vllm.vllm_compat.contracts.running import LORA_NAME_PREFIX
from brevitas_vllm.vllm_compat.contracts.serving import SHARED_EXPERTS_STREAM
from brevitas_vllm.vllm_compat.lint import Linter
from brevitas_vllm.vllm_compat.versions import too_old


def test_each_name_is_declared_once_and_each_feature_has_a_contract():
    assert [x for x, count in Counter(each.label for each in CONTRACTS).items() if count > 1] == []
    assert {each.feature for each in CONTRACTS} == set(Feature)


def test_each_private_name_has_its_reason():
    def is_private(each):
        parts = each.path.replace(":", ".").split(".")
        return any(part.startswith("_") and not part.endswith("__") for part in parts)

    assert [each.path for each in CONTRACTS if is_private(each) and not each.why] == []


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("from vllm.utils import _helper", "vllm.utils:_helper is private"),
        ("from vllm._custom_ops import gemm", "is private"),
        ("import vllm._custom_ops as ops", "vllm._custom_ops is private"),
        ("import_module('vllm._custom_ops')", "vllm._custom_ops is private"),
        ("from vllm import A\nset_attributes(A, forward=ours)", "This patches A"),
        ("from vllm import A\nwrap_method(A, 'forward', ours)", "This patches A"),
        ("module._stream = None", "_stream is private"),
        ("count = runner._count", "_count is private"),
        ("getattr(layer, '_k_scale_float', 1.0)", "_k_scale_float is private"),
        ("getattr(layer, f'_{letter}_scale')", "put together"),
        ("getattr(layer, 'is_new_flag', False)", "is_new_flag has no contract"),
        ("vars(layer).get('is_new_flag')", "is_new_flag has no contract"),
        ("vars(layer)['is_new_flag'] = True", "is_new_flag has no contract"),
        ("set_attributes(layer, is_new_flag=True)", "is_new_flag has no contract"),
        ("layer.query_quant = None", "query_quant is set unchecked"),
        ("Attention.forward = ours", "forward is set unchecked"),
        ("from vllm import A\nclass B(A):\n def _hook(self): ...", "_hook overrides a private"),
        ("set_attributes(layer, query_quant=None)", None),
        ("layer.brevitas = module", None),
        ("from vllm import A\nclass B(A):\n def _own(self): self._own()", None),
    ],
)
def test_the_lint(source, problem):
    found = Linter([tree := ast.parse(source)]).violations(tree)
    assert [problem in line for line in found] == ([True] if problem else [])


def test_setting_an_attribute_that_is_gone_is_an_error():
    layer = SimpleNamespace(other=1)
    with pytest.raises(RefusedError, match=r"needs for shared experts.*_stream is gone"):
        SHARED_EXPERTS_STREAM.set(None, layer)
    with pytest.raises(AttributeError, match="gone"):
        set_attributes(layer, gone=None)
    with pytest.raises(AttributeError, match="gone"), replaced_attributes(layer, other=2, gone=0):
        pass
    assert vars(layer) == {"other": 1}


def test_a_patch_is_applied_once():
    class Layer:
        def _stream(self):
            return 1

    def doubled(original, layer):
        return 2 * original(layer)

    for _ in range(3):
        SHARED_EXPERTS_STREAM.wrap(doubled, Layer)
    assert Layer()._stream() == 2


def test_a_failed_import_is_a_refusal_of_its_feature(monkeypatch):
    monkeypatch.setattr("brevitas_vllm.vllm_compat.availability.obstacle", lambda _: None)
    with pytest.raises(RefusedError, match=r"needs for LoRA .*a_lost_name"), needs(Feature.LORA):
        from os import a_lost_name  # noqa: F401


def test_a_vendors_wrapper_that_hides_a_signature_breaks_no_contract(monkeypatch):
    def problem():
        return contract.Call(Feature.LORA, "shlex:quote", "s").problem()

    monkeypatch.setattr("shlex.quote", lambda *args, **kwargs: None)
    assert problem() is None
    monkeypatch.setattr("shlex.quote", lambda text: None)
    assert "It now takes (text)" in problem()


def test_an_override_names_a_changed_signature(monkeypatch):
    theirs, ours = "json:JSONEncoder.encode", "json:JSONDecoder"
    monkeypatch.setattr("json.JSONDecoder.encode", lambda self, o: None, raising=False)
    assert contract.Override(Feature.LORA, theirs, ours).problem() is None
    monkeypatch.setattr("json.JSONDecoder.encode", lambda self: None)
    problem = contract.Override(Feature.LORA, theirs, ours).problem()
    assert problem == f"{theirs} now takes (self, o), and ours (self)"


@pytest.mark.parametrize(("version", "is_broken"), [("0.35.0", True), ("0.35.1rc1.dev200", False)])
def test_a_build_between_releases_may_lack_what_only_some_have(monkeypatch, version, is_broken):
    monkeypatch.setattr("brevitas_vllm.vllm_compat.versions.installed", lambda _: version)
    assert bool(contract.Contract(Feature.LORA, "os:gone", releases="<0.36").problem()) == is_broken


@pytest.mark.parametrize(
    ("version", "is_refused", "has_prefix"),
    [
        ("0.33.1", True, True),
        ("0.34.0rc1+acme", False, True),
        ("0.36.0rc1", False, False),
        ("0.1.dev5+g1", False, False),
    ],
)
def test_releases(monkeypatch, version, is_refused, has_prefix):
    monkeypatch.setattr("brevitas_vllm.vllm_compat.versions.installed", lambda _: version)
    assert (bool(too_old(version)), LORA_NAME_PREFIX.is_expected()) == (is_refused, has_prefix)
