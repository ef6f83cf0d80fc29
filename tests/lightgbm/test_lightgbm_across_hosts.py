"""`train` between separate hosts, of which one joins and one freezes."""

import time

import numpy as np
import pytest
from sklearn import datasets, metrics

import raymesh
from raymesh.lightgbm import train


@pytest.mark.hosts
def test_a_joining_and_a_frozen_host_change_nothing(tmp_path):
    frame = datasets.load_breast_cancer(as_frame=True).frame
    frame.to_parquet(tmp_path, partition_cols=["target"])
    params = {"objective": "binary", "feature_fraction": 0.5}
    options = {"label": "target", "num_boost_round": 70}
    options["valid_sets"] = {"from the driver": [frame[:300], lambda: frame[300:]]}
    nodes, sizes, frozen = [], [], []

    def on_round(done, _):
        members = mesh.status().result().groups[-1].members
        sizes.append(sum(member.state == "alive" for member in members))  # Not one still joining.
        if done == 3:
            nodes.append(cluster.add_node())
        if len(nodes) == 3 and 3 not in sizes:
            time.sleep(0.4)  # leaves rounds to train once the joiner is ready
        if sizes.count(3) == 5 and not frozen:
            frozen.append(done)
            cluster.freeze_node(nodes[0])

    with raymesh.testing.Cluster(hosts=True, num_cpus=0) as cluster:
        nodes += [cluster.add_node(), cluster.add_node()]
        with raymesh.start(cluster.address, node_timeout=4) as mesh:
            expected = train(mesh, params, frame, scale=2, **options).result()
            scale = raymesh.Scale(2, 3, resize_interval=0.5)
            result = train(
                mesh, params, tmp_path, scale=scale, on_round=on_round, **options
            ).result()
            cluster.kill_node(nodes[0])

    assert len({node.address for node in nodes}) == 3
    assert (sizes[0], max(sizes), sizes[-1], len(sizes)) == (2, 3, 2, 70)
    assert result.restarts == 2
    assert result.evals == expected.evals
    np.testing.assert_array_equal(result.predict(frame), expected.predict(frame))
    assert metrics.roc_auc_score(frame["target"], result.predict(frame)) > 0.99
