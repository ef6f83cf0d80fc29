"""Options that several commands take."""

import click

address_option = click.option(
    "--address",
    metavar="HOST:PORT",
    help="The Ray cluster. Default: RAY_ADDRESS, else the one started on this machine.",
)
