"""Clou: where and when. It knows tasks and workers; features join it through `Extension`."""
