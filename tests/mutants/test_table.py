import pytest

from brevitas_vllm_conformance.cases import cases_for
from mutants.__main__ import shard_of
from mutants.limits import VERIFIED
from mutants.table import MUTANTS


@pytest.mark.parametrize("name", MUTANTS)
def test_each_mutant_still_fits_the_source_and_the_default_suite(name):
    mutant = MUTANTS[name]
    compile(mutant.mutated(), mutant.file, "exec")
    assert mutant.case in (*map(str, cases_for(full=False)), *VERIFIED)


def test_the_shards_have_each_mutant_once():
    shards = [shard_of(list(MUTANTS), index, 3) for index in (1, 2, 3)]
    assert sorted(name for shard in shards for name in shard) == sorted(MUTANTS)
    assert min(map(len, shards)) > len(MUTANTS) // 4
