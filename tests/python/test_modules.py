"""What the sharded collections take, return and refuse."""

import copy
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torchrec import DataType, EmbeddingBagCollection, KeyedJaggedTensor

import shardwright
from shardwright import _native
from tests.python.models import KEYS, ROWS, Ranker, assert_close, assert_equal, bags, batch, dlrm, flatten


@pytest.fixture(scope="module")
def sharded():
    """In FP32, so that the float model is its oracle."""
    return shardwright.shard_quant_model(Ranker(), 2, quantization_dtype=torch.float)[0]


def one_key(ids, lengths):
    return KeyedJaggedTensor(["user"], torch.tensor(ids), lengths=torch.tensor(lengths))


def user_table(**options):
    return shardwright.shard_quant_model(EmbeddingBagCollection([bags("user")]), **options)[0]


def every_other(tensor):
    return torch.stack([tensor, torch.zeros_like(tensor)], dim=1)[:, 0]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_any_key_order_width_and_strides(sharded, dtype):
    for keys in (KEYS, KEYS[::-1]):
        given = batch(1, keys=keys, dtype=dtype)
        expected = Ranker()(given)
        ids, weights = every_other(given.values()), every_other(given.weights())
        assert_close(sharded(KeyedJaggedTensor(keys, ids, weights, every_other(given.lengths()))), expected)
        assert_close(sharded(KeyedJaggedTensor(keys, ids, weights, offsets=given.offsets())), expected)


@pytest.mark.parametrize("output_dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_lengths_of_any_layout_give_what_offsets_give(output_dtype):
    """Without weights, a batch with lengths takes the path of one native call."""
    ebc = user_table(output_dtype=output_dtype)
    ids, lengths = torch.tensor([9, 3, 1, 4, 1], dtype=torch.int32)[1:], torch.tensor([2]).expand(2)
    expected = ebc(KeyedJaggedTensor(["user"], ids, offsets=torch.tensor([0, 2, 4]))).values()
    assert expected.dtype == output_dtype
    for given in (ids, every_other(ids), ids.as_subclass(type("Ids", (torch.Tensor,), {}))):
        assert_equal(ebc(KeyedJaggedTensor(["user"], given, lengths=lengths)).values(), expected)


def test_weights_of_another_type_that_need_gradients(sharded):
    given = batch()
    features = KeyedJaggedTensor(KEYS, given.values(), given.weights().double().requires_grad_(), given.lengths())
    with torch.enable_grad():
        assert_equal(sharded.weighted(features).values(), sharded.weighted(given).values())


def test_no_samples_and_no_ids(sharded):
    assert sharded.ebc(batch(samples=0)).values().shape == (0, 32 + 64 + 64 + 48)
    assert sharded.ec(batch(samples=0))["clicks"].values().shape == (0, 32)
    assert_equal(user_table()(one_key([], [0, 0])).values(), torch.zeros(2, 32))


@pytest.mark.parametrize("named", [["user", "movie", "history", "clicks"], ["history", "user", "movie"]])
def test_variable_batch(sharded, named):
    keys, strides = ["user", "movie", "history", "clicks"], [[1], [3], [2], [2]]
    indices = {"user": [0, 0, 0], "movie": [0, 1, 2], "history": [1, 0, 1], "clicks": [0, 1, 1]}
    features = KeyedJaggedTensor(
        keys,
        torch.arange(13),
        lengths=torch.tensor([2, 1, 1, 1, 3, 2, 1, 2]),
        stride_per_key_per_rank=strides,
        inverse_indices=(named, torch.tensor([indices[key] for key in named])),
    )
    assert_close(sharded.ebc(features).values(), Ranker().ebc(features).values())
    if "clicks" in named:
        assert_equal(flatten(sharded.ec(features)), flatten(Ranker().ec(features)))


def test_a_bad_id_is_refused_and_the_next_batch_served():
    ebc = user_table()
    good = ebc(one_key([3], [1, 0])).values()
    with pytest.raises(shardwright.InvalidInputError, match=f"'user'.*sample 1.*{ROWS}"):
        ebc(one_key([3, ROWS], [1, 1]))
    assert_equal(ebc(one_key([3], [1, 0])).values(), good)

    lenient = shardwright.shard_quant_model(ebc, bad_ids="skip")[0]
    assert_equal(lenient(one_key([3, ROWS, -7], [1, 2])).values(), good)
    assert lenient.skipped_ids == 2


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (batch(keys=["usr"]), "'user'"),
        (one_key([1.5], [1]), "values is fp32"),
        (one_key([1, 2], [1]), "bags hold 1 id, but its values holds 2"),
        (one_key([[1]], [1]), "must be an int32 or int64 vector"),
        (one_key([1], [1]).to(torch.device("meta")), "meta device"),
        ({"user": [1]}, "are a dict, but must be a KeyedJaggedTensor"),
    ],
)
def test_bad_batches(features, message):
    with pytest.raises(shardwright.InvalidInputError, match=message):
        user_table()(features)


def test_outputs_are_their_own_and_outlive_the_model():
    ebc = user_table()
    first = ebc(batch(0)).values()
    kept = first.clone()
    ebc(batch(1)).values().zero_()
    del ebc
    gc.collect()
    assert_equal(first, kept)


def test_many_threads_at_once(sharded):
    batches = [batch(seed, samples=200) for seed in range(16)]
    expected = [sharded.ebc(features).values() for features in batches]
    with ThreadPoolExecutor(4) as pool:
        assert_equal(list(pool.map(lambda features: sharded.ebc(features).values(), batches)), expected)


def test_the_gil_is_released_during_a_lookup():
    engine = user_table(threads=1)._engine
    ids = torch.zeros(100_000, dtype=torch.long)
    features = _native.Batch(["user"], ids, torch.tensor([len(ids)]), None, None, [], None)
    go, ran = threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: go.wait() and ran.set())
    interval = sys.getswitchinterval()
    other.start()
    sys.setswitchinterval(1000)  # The other thread now runs only if this one gives way.
    try:
        go.set()
        for _ in range(10_000):
            engine.forward(features)
            if ran.is_set():
                break
        assert ran.is_set()
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_it_answers_as_torchrecs_module_does(sharded):
    model = Ranker()
    assert [table.name for table in sharded.ebc.embedding_bag_configs()] == ["user", "movie", "watched"]
    assert [sharded.ebc.is_weighted(), sharded.weighted.is_weighted()] == [False, True]
    assert sharded.ec.embedding_names_by_table() == model.ec.embedding_names_by_table()
    assert (sharded.ec.embedding_dim(), sharded.ec.need_indices()) == (32, True)
    assert not sharded.ebc.training
    assert user_table().embedding_bag_configs()[0].data_type == DataType.INT8
    assert f"user: {ROWS} x 32 INT8, table_wise on ranks [0]" in repr(user_table())


def test_copies_share_the_tables_until_one_loads_others(sharded):
    expected = sharded(batch())
    twin = copy.deepcopy(sharded)
    assert_equal(twin(batch()), expected)
    twin.load_state_dict({name: 0 * tensor for name, tensor in Ranker().state_dict().items()})
    assert not twin.ebc(batch()).values().any()
    assert_equal(sharded(batch()), expected)


def test_outputs_go_where_the_dense_layers_went():
    model = shardwright.shard_quant_model(dlrm())[0].to("meta", torch.half)
    ebc = model.sparse_arch.embedding_bag_collection
    assert (ebc(batch()).values().device.type, ebc(batch()).values().dtype) == ("meta", torch.float)
    expected = shardwright.shard_quant_model(dlrm())[0].sparse_arch(batch())
    assert_equal(model.to_empty(device="cpu").sparse_arch(batch()), expected)


def test_inference_mode_and_compile():
    model, dense = shardwright.shard_quant_model(dlrm())[0], torch.rand(6, 4)
    compiled = torch.compile(model, backend="eager")
    for seed in range(2):
        expected = model(dense, batch(seed))
        assert_equal(compiled(dense, batch(seed)), expected)
        with torch.inference_mode():
            assert_equal(model(dense, batch(seed)), expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_tracing_is_refused_since_it_would_freeze_one_batch():
    ebc = user_table()
    with pytest.raises(shardwright.InvalidInputError, match="cannot be traced"):
        torch.jit.trace(lambda ids: ebc(KeyedJaggedTensor(["user"], ids, lengths=ids)).values(), torch.tensor([1]))


def test_a_list_of_keys_that_is_changed_in_place_is_read_again():
    model = shardwright.shard_quant_model(EmbeddingBagCollection([bags("a"), bags("b")]))[0]
    keys = ["a", "b"]

    def ask(*ids):
        return model(KeyedJaggedTensor(keys, torch.tensor(ids), lengths=torch.tensor([1, 1]))).values()

    first = ask(1, 2)
    keys.reverse()
    assert_equal(ask(2, 1), first)
    assert not torch.equal(ask(1, 2), first)
    keys[0] = "c"
    with pytest.raises(shardwright.InvalidInputError, match="'b'"):
        ask(1, 2)
    keys[0] = "b"
    assert_equal(ask(2, 1), first)
