import json
import os
import shutil

import nodes
import pytest
import safetensors.torch as stock
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from huggingface_hub import hf_hub_download
from sluicefs import safetensors
from sluicefs.checkpoint import Reader, Writer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor, zeros
from transformers import AutoConfig, AutoModelForCausalLM


def tensors():
    torch.manual_seed(0)
    return {
        "wide": torch.randn(7, 40_000),
        "deep": torch.randn(5, 9, 11).to(torch.bfloat16),
        "mask": torch.rand(13) < 0.5,
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0, 3),
    }


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("world_size", [1, 3, 6])
def test_each_rank_gets_its_slice(mounted, axis, world_size):
    whole = tensors()
    stock.save_file(whole, mounted / "t")
    split = {"wide": axis, "deep": axis}
    for rank in range(world_size):
        found = safetensors.load_file(mounted / "t", split=split, rank=rank, world_size=world_size)
        for name, tensor in whole.items():
            if name in split:
                tensor = [*tensor.chunk(world_size, axis), *[tensor.narrow(axis, 0, 0)] * 3][rank]
            assert_same(found[name], tensor)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_rank_reads_only_its_own_bytes(fs, folder, axis):
    safetensors.save_file({"w": torch.randn(8, 40_000)}, f"{folder}/t", fs=fs)
    header = fs.stat(f"{folder}/t").st_size - 8 * 40_000 * 4
    with nodes.counting() as counts:
        safetensors.load_file(f"{folder}/t", split={"w": axis}, rank=1, world_size=4, fs=fs)
    assert counts == {"host_direct_bytes": header + 8 * 40_000}


def test_saved_files_are_standard_and_an_index_loads_into_other_dtypes_and_layouts(folder, mounted):
    whole, url = tensors() | {"turned": torch.randn(4, 6).T}, f"sluicefs://default/{folder}"
    files = {name: f"{len(name) % 2}.safetensors" for name in whole}
    for file in set(files.values()):
        part = {name: tensor for name, tensor in whole.items() if files[name] == file}
        safetensors.save_file(part, f"{url}/{file}", {"format": "pt"})
        assert_same(stock.load_file(mounted / file), part)
    (mounted / "index.json").write_text(json.dumps({"weight_map": files}))

    into = {"wide": torch.zeros(40_000, 7).T, "deep": torch.zeros(5, 9, 11), "new": torch.ones(1)}
    with pytest.raises(ValueError, match="'mask' is .13. in the file"):
        safetensors.load_into(into | {"mask": torch.zeros(2)}, f"{url}/index.json")
    assert not into["wide"].any()
    assert safetensors.load_into(into, f"{url}/index.json") == ["new"]
    assert into["wide"].equal(whole["wide"]) and into["deep"].equal(whole["deep"].float())


@pytest.mark.parametrize(
    "damage",
    [
        lambda good: b"",
        lambda good: good[:-1],
        lambda good: b"\xff" * 8 + good[8:],
        lambda good: good.replace(b"F32", b"F33"),
        lambda good: good.replace(b"[7,", b"[8,"),
        lambda good: good.replace(b"{", b"[", 1),
    ],
)
def test_a_damaged_file_is_named(mounted, damage):
    (mounted / "t").write_bytes(damage(stock.save(tensors())))
    with pytest.raises(ValueError, match="/t' is no safetensors file"):
        safetensors.load_file(mounted / "t")


def test_distilgpt2_gives_the_logits_of_from_pretrained(fs, folder):
    name, path = "distilbert/distilgpt2", f"{folder}/model.safetensors"
    with (
        open(hf_hub_download(name, "model.safetensors"), "rb") as source,
        fs.open(path, "wb") as copy,
    ):
        shutil.copyfileobj(source, copy, 16 << 20)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name)).eval()
    assert safetensors.load_into(model.state_dict(), path, fs=fs) == ["lm_head.weight"]
    fs.remove(path)
    tokens = torch.arange(100, 2100, 50)[None]
    assert_same(model(tokens).logits, AutoModelForCausalLM.from_pretrained(name)(tokens).logits)


def state():
    torch.manual_seed(1)
    return {
        "large": torch.randn(64, 32_768),
        "turned": torch.randn(600, 700).T,
        "small": torch.randn(9),
        "step": 7,
    }


def blank():
    return {name: it * 0 for name, it in state().items()}


def test_checkpoints_pass_between_ours_and_pytorchs_own_classes(folder, mounted):
    dcp.save(state(), storage_writer=Writer(f"sluicefs://default/{folder}/a/ours"))
    dcp.async_save(state(), storage_writer=Writer(mounted / "later")).result()
    dcp.save(state(), checkpoint_id=mounted / "stock")
    for reader in (
        dcp.FileSystemReader(mounted / "a/ours"),
        Reader(mounted / "later"),
        Reader(mounted / "stock"),
    ):
        dcp.load(loaded := blank(), storage_reader=reader)
        assert_same(loaded, state())


def reshard(rank, meeting, url):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    mesh, whole = init_device_mesh("cpu", (2,)), state()["large"]
    dcp.save({"w": distribute_tensor(whole, mesh, [Shard(0)])}, storage_writer=Writer(url))
    loaded = {"w": zeros(whole.shape, device_mesh=mesh, placements=[Shard(1)])}
    with nodes.counting() as counts:
        dcp.load(loaded, storage_reader=Reader(url))
    assert_same(loaded["w"].to_local(), whole.chunk(2, 1)[rank])
    assert 0 <= counts["host_direct_bytes"] - whole.nbytes // 2 < whole.nbytes // 20, counts
    dist.destroy_process_group()


def test_two_ranks_reshard_and_read_their_slices_straight_into_their_tensors(folder, tmp_path):
    torch.multiprocessing.spawn(reshard, (tmp_path / "meeting", f"sluicefs://default/{folder}"), 2)
