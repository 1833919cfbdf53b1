"""What ComfyUI loads, once this folder is copied into its custom_nodes. See docs/comfyui.md."""

from skiptile.integrations.comfyui import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]
