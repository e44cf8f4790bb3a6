"""The fixture `ray`. While a test holds it, pytest and all that it starts are inside the cluster's namespaces."""

import pytest
from ray_cluster import RayCluster, what_is_missing

_clusters = []


@pytest.fixture
def ray(request, monkeypatch):
    """One cluster serves the whole session, whichever files import this."""
    if missing := what_is_missing():
        pytest.skip(f"needs {missing}")
    if not _clusters:
        _clusters.append(RayCluster(cpus_per_node=2))
        request.config.add_cleanup(_clusters[0].close)
    cluster = _clusters[0]
    cluster.start_worker()
    for name, value in cluster.environment.items():
        monkeypatch.setenv(name, value)
    with cluster.inside():
        yield cluster
