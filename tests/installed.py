"""The whole pack in a real server as a user installs it, with miniature models under the real files' names."""

import shutil
from pathlib import Path

from PIL import Image
from support import miniature

from benchmarks.comfy_server import serve, write_model
from h3lean.bench import synthetic, synthetic_vae

REPOSITORY = Path(__file__).parents[1]
EXAMPLES = sorted((REPOSITORY / "example_workflows").glob("*.json"))
MODEL, VIDEO_VAE = "minimax_h3_fl2va_pruned_int8_convrot", "minimax_h3_video_vae_int8_convrot"
FASTH3 = "fastvideo_fasth3_8step_v2_pruned_int8_convrot"


def copy_pack(folder):
    shutil.copytree(REPOSITORY, folder, ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "dist"))


def installed(comfyui, base, *flags):
    for name in (MODEL, "minimax_h3_ref2va_pruned_int8_convrot"):
        write_model(base, "diffusion_models", name, miniature("int8"))
    write_model(base, "diffusion_models", FASTH3, miniature("int8", gated=True))
    lora = synthetic.lora(miniature(), synthetic.LINEARS)
    write_model(base, "loras", "minimax_h3_fl2v_turbo_8step_v1.0_comfyui_bf16", lora)
    write_model(base, "text_encoders", "qwen3vl_32b_minimax_h3_nvfp4_awq", {})
    write_model(base, "vae", VIDEO_VAE, synthetic_vae.video_vae(synthetic_vae.MINIATURE))
    write_model(base, "vae", "minimax_h3_audio_vae_fp32", synthetic_vae.audio_vae(synthetic_vae.MINIATURE_AUDIO))
    (base / "input").mkdir()
    Image.linear_gradient("L").convert("RGB").save(base / "input" / "example.png")
    copy_pack(base / "custom_nodes" / "h3lean")
    shutil.copy(REPOSITORY / "tests" / "data" / "miniature_loaders.py", base / "custom_nodes")
    packs = [path.name for path in (base / "custom_nodes").iterdir()]
    return serve(comfyui, base, "--disable-all-custom-nodes", "--whitelist-custom-nodes", "probe", *packs, *flags)
