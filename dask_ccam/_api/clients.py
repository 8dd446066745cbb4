"""Check the `client` argument of a public function."""

from __future__ import annotations

from distributed import Client, get_client


def require_client(client: Client | None, caller: str) -> Client:
    """The client that was passed, or else the current one. It is open."""
    if client is None:
        try:
            client = get_client()
        except ValueError:
            raise ValueError(
                f"{caller} uses the workers of a cluster, so it needs an open distributed.Client"
            ) from None
    if not isinstance(client, Client):
        has_one = isinstance(client, str) or hasattr(client, "scheduler_address")
        hint = f" Connect with Client({'address' if isinstance(client, str) else 'cluster'})." * has_one
        raise TypeError(f"{caller}: client must be a distributed.Client, not {type(client).__name__}.{hint}")
    if client.status in ("closing", "closed"):
        raise ValueError(f"{caller} needs an open distributed.Client, and this one is closed")
    return client
