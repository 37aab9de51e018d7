"""Messages to token ids and back, for a model whose registry entry has a tokenizer.

The `tokens` extra is imported only when a tokenizer is first asked for.
"""

from rollyard.gateway.rendering.cache import Renderers
from rollyard.gateway.rendering.protocol import Renderer

__all__ = ["Renderer", "Renderers"]
