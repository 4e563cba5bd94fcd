"""Collectives and data parallel training on real ranks, against NumPy and against one process."""

import functools
import os

import numpy as np
import pytest
from devices import DEVICES, is_webgpu, require
from op_table import FULL
from ranks import collectives, resuming, training
from ranks.launch import World, exit_of, results

import parigrad as pg
from parigrad.backends import cuda
from parigrad.distributed import nccl


def _worlds():
    for device in DEVICES:
        if device == "cuda":
            yield pytest.param(World(device, max(1, cuda.count()), "nccl"), id="cuda-nccl")
            yield pytest.param(World(device, 2), id="cuda-shared")
        elif FULL or not is_webgpu(device) or len(DEVICES) == 1:
            yield pytest.param(World(device, 2), id=device)
    if "cpu" in DEVICES:
        yield pytest.param(World("cpu", 1, "mock"), id="mock-alone")
        if FULL:
            yield pytest.param(World("cpu", 3), id="three")
            yield pytest.param(World("cpu", 2, "mock"), id="mock-nccl")


@pytest.fixture(params=_worlds())
def world(request, tmp_path_factory):
    with require(request.param.device):
        if request.param.route == "nccl" and nccl.library() is None:
            pytest.skip("NCCL is missing")
        own = tmp_path_factory.getbasetemp()
        yield request.param._replace(folder=own.parent if "PYTEST_XDIST_WORKER" in os.environ else own)


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


def all_four(parts, rank):
    total = functools.reduce(np.add, parts)
    return total, np.split(total, len(parts))[rank], np.concatenate(parts), parts[-1]


def test_ranks_know_their_numbers_and_agree_on_small_things(world):
    found = results(collectives.agreements, world)
    assert [x[:3] for x in found] == [(rank, {"from": 0}, (False, True)) for rank in range(world.size)]
    if "PARIGRAD_NUM_THREADS" not in os.environ:
        assert sum(x[3] for x in found) <= max(world.size, os.cpu_count())
    assert [x[4] for x in found] == [rank * (world.route == "nccl") for rank in range(world.size)]


def test_collectives_match_numpy_in_every_dtype(world):
    for rank, found in enumerate(results(collectives.every_dtype, world)):
        for dtype in collectives.DTYPES:
            parts = [collectives.values_of(each, dtype) for each in range(world.size)]
            for result, expected in zip(found[dtype], all_four(parts, rank), strict=True):
                assert_same(result, expected)


def test_mean_max_and_min_match_numpy_and_keep_nan(world):
    parts = np.stack([collectives.values_of(rank) for rank in range(world.size)])
    parts[range(world.size), range(world.size), 0] = np.nan
    for found in results(collectives.other_ops, world):
        for op in ("mean", "max", "min"):
            assert_same(found[op], getattr(parts, op)(0))


def test_scalars_views_and_empty_arrays_are_exchanged(world):
    parts = np.stack([collectives.values_of(rank) for rank in range(world.size)])
    views, empty = np.concatenate([x.T[::2] for x in parts]), np.concatenate(parts[..., :0])
    for found in results(collectives.odd_shapes, world):
        for result, expected in zip(found, (parts[:, 0, 0], parts[:, 0, 0].sum(), views, empty), strict=True):
            assert_same(result, expected)


def test_compiled_collectives_run_at_each_call_though_a_rank_drops_the_result(world):
    for rank, calls in enumerate(results(collectives.compiled, world)):
        total = 0
        for number, found in enumerate(calls):
            parts = [collectives.values_of(each) + number for each in range(world.size)]
            total = world.size * total + sum(parts)
            expected = *all_four([x + 1 for x in parts], rank), total, parts[rank] if rank else 2 * sum(parts)
            for result, wanted in zip(found, expected, strict=True):
                assert_same(result, wanted)


def test_gradients_are_those_of_all_ranks_losses_together(world):
    parts = [collectives.values_of(rank) for rank in range(world.size)]
    scales = np.arange(1, world.size + 1)
    by_row = scales.repeat(collectives.ROWS // world.size)[:, None]
    for rank, runs in enumerate(results(collectives.gradients, world)):
        is_root = rank == world.size - 1
        halves = sum(parts) * scales.sum(), sum(parts) * by_row, parts[rank] * scales.sum()
        for found in runs:
            np.testing.assert_array_equal(found, 2 * np.stack([*halves, halves[2] * is_root]))


def test_an_exact_sum_adds_the_ranks_from_first_to_last(world):
    for found in results(collectives.exact_sum, world):
        assert_same(found, functools.reduce(np.add, map(collectives.spread_out, range(world.size))))


def test_collectives_go_through_nccl_only_with_a_gpu_for_each_rank(world):
    wanted = {"ncclAllReduce", "ncclReduceScatter", "ncclAllGather", "ncclBroadcast"}
    for counts in results(collectives.calls_into_nccl, world):
        assert counts == {} if world.route == "host" else wanted <= counts.keys() and counts["ncclCommInitRank"] == 1


@functools.cache
def in_one_process(case, device):
    return case()


@pytest.mark.parametrize("case", [training.gpt, training.sharded_gpt], ids=["whole", "sharded"])
def test_fifty_steps_match_one_process_with_the_same_global_batch(world, case):
    expected, _ = in_one_process(training.gpt, world.device)
    assert expected[-1] < expected[0] / 2
    found = results(case, world)
    for losses, weights in found:
        np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-4)
        np.testing.assert_equal(weights, found[0][1])


def test_a_bad_label_on_one_rank_is_a_step_that_no_rank_takes(world):
    (_, _, expected), _ = in_one_process(training.bad_label_on_one_rank, world.device)
    for ends in results(training.bad_label_on_one_rank, world):
        for raised, steps, weight in ends:
            assert (raised, steps) == ([1], 3)
            np.testing.assert_allclose(weight, expected, rtol=0, atol=1e-5)


def test_training_goes_through_nccl_only_with_a_gpu_for_each_rank(world):
    for counts in results(training.calls_into_nccl, world):
        assert counts == {} if world.route == "host" else min(counts["ncclAllReduce"], counts["ncclAllGather"]) >= 50


def test_unequal_and_empty_parts_accumulate_and_resume_as_in_one_process(world, tmp_path):
    expected = training.feed(training.small_trainer(grad_accum_steps=2), range(12))
    found = results(training.accumulated, world)
    for metrics, _ in found:
        np.testing.assert_allclose(metrics, expected, rtol=1e-5)
    (path := tmp_path / "state.safetensors").write_bytes(found[0][1])
    alone = training.small_trainer(grad_accum_steps=2)
    alone.load(path)
    np.testing.assert_allclose(training.feed(alone, range(5, 12)), expected[2:], rtol=1e-5)


def test_sharded_muon_ends_in_the_state_of_one_process(world):
    expected = in_one_process(training.sharded_muon, world.device)
    for found in results(training.sharded_muon, world):
        assert found.keys() == expected.keys()
        for name, values in expected.items():
            np.testing.assert_allclose(found[name], values, atol=1e-5, err_msg=name, strict=True)


def test_ranks_with_one_seed_drop_different_elements_and_stay_in_one_stream(world):
    masks, later = zip(*results(training.dropout_masks, world), strict=True)
    assert len({mask.tobytes() for mask in masks}) == world.size
    assert len({draws.tobytes() for draws in later}) == 1
    assert_same(masks[0], training.dropout_masks()[0])


def test_small_updates_to_narrow_weights_add_up_through_sharding_and_saving(world):
    expected = 1 - 33 * 2.0**-13 * np.arange(5)
    for weights, masters in results(resuming.narrow_weights, world):
        assert (weights, masters) == ((np.round(expected * 256) / 256).tolist(), expected.tolist())


def test_each_rank_gets_its_own_random_stream_back(world):
    first, again = zip(*results(resuming.own_streams, world), strict=True)
    assert first == again and len(set(map(tuple, first))) == world.size


def test_further_ranks_share_the_saved_stream_only_if_they_shared_one(world):
    shared, own = zip(*results(resuming.streams_from_fewer_ranks, world), strict=True)
    pg.random.seed(100)
    assert set(shared) == {own[0]} == {pg.random.bits().item()}
    assert len(set(own)) == world.size


def test_sharding_divides_the_optimizers_memory(world):
    for whole, sharded in results(training.held_bytes, world):
        assert whole >= 0.9 * (2 << 20)
        assert whole - sharded >= 0.9 * (2 << 20) * (1 - 1 / world.size) - (1 << 16)


def test_exact_bits_depend_on_neither_sharding_nor_device(world):
    for on_cpu, sharded in results(training.exact_weights, world):
        np.testing.assert_equal(sharded, on_cpu)


def test_a_save_that_fails_is_an_error_on_every_rank(world):
    assert all("beneath a file" in message for message in results(training.failed_save, world))


@pytest.mark.parametrize("module", [collectives, training], ids=["collectives", "training"])
def test_ranks_that_finish_together_exit_cleanly(world, module):
    code, output = exit_of(module, world)
    assert code == 0 and "Traceback" not in output, output


def test_without_a_launcher_collectives_give_their_operand(device):
    x = pg.arange(6).reshape(2, 3)
    assert (pg.distributed.rank(), pg.distributed.world_size()) == (0, 1)
    for result in collectives._all_four(x):
        assert_same(result.numpy(), x.numpy())
