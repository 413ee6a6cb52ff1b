from bench import probes


def test_the_partition_probe_fuses_the_chain_that_it_builds():
    figures = probes.partition(20)
    assert (figures["nodes"], figures["nodes_after"]) == (20, 10)


def test_the_shapes_probe_reads_memory_up_to_the_last_shape():
    assert list(probes.shapes(3)["resident_mb_after_shapes"]) == [0, 1, 2, 3]
