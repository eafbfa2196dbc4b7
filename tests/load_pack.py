"""Loads a copy of the pack as ComfyUI does, samples through it, and prints what that took and changed.

python tests/load_pack.py COMFYUI_FOLDER PACK_FOLDER [MODULE_TO_HIDE ...]
"""

import asyncio
import importlib
import json
import sys
import time


def core():
    """Every function and method of ComfyUI's model code and of comfy-kitchen."""
    owners = [module for name, module in sys.modules.items() if name.split(".")[0] in ("comfy", "comfy_kitchen")]
    owners += [member for module in owners for member in vars(module).values() if type(member) is type]
    return {(repr(owner), name): member for owner in owners for name, member in vars(owner).items() if callable(member)}


async def main(comfyui, pack, *hidden):
    sys.modules.update(dict.fromkeys(["h3lean", *hidden]))
    sys.path[0] = comfyui
    import torch
    from comfy.cli_args import args

    args.cpu, args.front_end_root = not torch.cuda.is_available(), pack
    importlib.import_module("utils.install_util")  # before ComfyUI's nodes put another `utils` on the path
    import nodes
    import server

    server.PromptServer(asyncio.get_running_loop())
    await nodes.init_public_apis()
    await nodes.load_custom_node(f"{comfyui}/comfy_extras/nodes_minimax_h3.py", module_parent="comfy_extras")
    before, modules, start = core(), set(sys.modules), time.perf_counter()
    assert await nodes.load_custom_node(pack)
    facts = {"seconds": time.perf_counter() - start, "imported": sorted(set(sys.modules) - modules)}

    node = nodes.NODE_CLASS_MAPPINGS["H3LeanModel"]
    package = node.__module__.partition(".hosts")[0]
    in_comfyui, synthetic, geometry = (
        importlib.import_module(f"{package}.{name}") for name in ("bench.in_comfyui", "bench.synthetic", "geometry")
    )
    model = in_comfyui.load(synthetic.as_stored(synthetic.checkpoint(synthetic.MINIATURE)), torch.bfloat16)
    [lean] = node.execute(model).args
    in_comfyui.sample(lean, geometry.Clip(64, 64, 5), 1)
    after = core()
    altered = [name for name, member in before.items() if after.get(name) is not member]
    print(json.dumps({**facts, "altered": altered, "report": lean.get_attachment("h3lean").report.text}))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
