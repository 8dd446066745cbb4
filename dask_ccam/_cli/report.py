"""`dask ccam report`."""

from __future__ import annotations

import json

import click

_FILE = click.Path(exists=True, dir_okay=False)


@click.command()
@click.argument("address")
@click.option("--json", "as_json", is_flag=True, help="Print everything, as JSON.")
@click.option(
    "--timeout",
    type=click.FloatRange(min=0, min_open=True),
    default=10,
    show_default=True,
    help="Seconds to wait for the scheduler.",
)
@click.option("--tls-ca-file", type=_FILE, help="CA certificates, in PEM format.")
@click.option("--tls-cert", "tls_client_cert", type=_FILE, help="This client's certificate, in PEM format.")
@click.option("--tls-key", "tls_client_key", type=_FILE, help="This client's private key, in PEM format.")
def report(address: str, as_json: bool, timeout: float, **files: str | None) -> None:
    """Show the stragglers of the scheduler at ADDRESS, and what was done about them."""
    from distributed import Client, Security

    import dask_ccam

    if not address.strip():  # Client would start a cluster of its own
        raise click.BadParameter("it is empty", param_hint="ADDRESS")
    given = {name: path for name, path in files.items() if path}
    try:
        security = Security(**given) if given else None
        client = Client(address, timeout=timeout, security=security, set_as_default=False)
    except (OSError, TypeError, ValueError) as error:
        raise click.ClickException(f"cannot reach a scheduler at {address}: {error}") from None
    with client:
        try:
            found = dask_ccam.report(client)
        except RuntimeError as error:  # the scheduler has another version
            raise click.ClickException(str(error)) from None
    click.echo(json.dumps(found.to_dict(), indent=2) if as_json else repr(found))
