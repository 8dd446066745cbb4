"""Clou: where and when. Worker profiles, placement, any-k finalization and rescue."""
