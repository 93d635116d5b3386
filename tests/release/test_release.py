"""What release 0.1.0 did, every later version does. The files in `stored/` came from the release's own code."""

import sys

import pytest

from tests.release import cases, derived, interface
from tests.release.cases import STORED, stored


def test_the_interface_has_all_that_the_release_had():
    released = (STORED / "interface.txt").read_text().splitlines()
    today = set(interface.statements())
    assert [statement for statement in released if statement not in today] == []


@pytest.mark.parametrize("case", stored("orders"))
def test_examples_come_in_the_same_order(case):
    assert cases.ORDERS[case]() == stored("orders")[case]


@pytest.mark.parametrize("case", stored("draws"))
def test_transforms_draw_the_same_random_numbers(case):
    assert cases.DRAWS[case]() == stored("draws")[case]


@pytest.mark.parametrize("case", stored("states"))
def test_a_state_has_the_same_keys_and_values(case):
    assert cases.STATES[case]() == stored("states")[case]


@pytest.mark.integration
@pytest.mark.parametrize("case", stored("torchdata"))
def test_a_stored_state_of_a_stateful_data_loader_resumes_as_it_did(case):
    pytest.importorskip("torchdata")
    source, workers, _ = cases.STATEFUL[case]
    saved = stored("torchdata")[case]
    assert cases.stateful_passes(source, workers, saved["state"]) == saved["passes"]


@pytest.mark.integration
@pytest.mark.parametrize("case", derived.TOKENIZE_CALLS)
def test_a_result_of_tokenize_has_the_same_name(case, tmp_path):
    pytest.importorskip("transformers")
    assert derived.result_names(derived.TOKENIZE_CALLS[case], tmp_path) == stored("derived")[case]


@pytest.mark.parametrize("case", derived.DERIVE_CALLS | derived.BYTECODE_CALLS)
def test_a_result_of_derive_is_found_if_its_fingerprint_is_that_of_the_function(case, tmp_path):
    name = f"fingerprints-{sys.implementation.cache_tag}"
    if not (STORED / f"{name}.json").exists():
        pytest.skip("the release's fingerprints were not recorded for this Python's bytecode")
    call = (derived.DERIVE_CALLS | derived.BYTECODE_CALLS)[case]
    ((file_name, fingerprint),) = stored(name)[case].items()
    result = derived.leave_release_result(tmp_path, file_name, fingerprint)
    assert call(cache_dir=tmp_path) == result
    if case in derived.DERIVE_CALLS:
        assert result == str(tmp_path / stored("derived")[case]["result"])
    (tmp_path / file_name).write_text("0" * 64)
    assert call(cache_dir=tmp_path) != result
