"""Fixtures for the tests of input files."""

import os

import pytest


@pytest.fixture(autouse=True, scope="module")
def no_syncs():
    """These tests write hundreds of tiny datasets, and none is about surviving a power cut."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield
