"""ComfyUI's entry point."""

WEB_DIRECTORY = "web"


async def comfy_entrypoint() -> object:
    # Deferred, because pytest also imports this file, outside any package.
    from .h3lean.hosts.comfyui.nodes import H3LeanExtension

    return H3LeanExtension()
