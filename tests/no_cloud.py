"""A pytest plug-in that keeps tests off real object stores, whose clients look for credentials on the network."""

import importlib.util
import os

import pytest

OWN_SERVER = "SHARDAX_TEST_STORE"


@pytest.fixture(autouse=True)
def only_the_tests_own_object_store(monkeypatch):
    if importlib.util.find_spec("obstore") is None:  # as on a GPU machine, which then has no client to guard
        return
    from shardax.io.files import object_store

    client = object_store._client

    def guarded(scheme, bucket):
        if OWN_SERVER not in os.environ:
            pytest.fail(f"{scheme}://{bucket} would reach a real object store. Use the `s3` fixture.")
        return client(scheme, bucket)

    monkeypatch.setattr(object_store, "_client", guarded)
