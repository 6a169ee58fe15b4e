"""The table of commands."""

import typer

from ofwjax.commands import gaps, ratings, video

app = typer.Typer(
    help="Projection-free online learning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in gaps.fill, ratings.complete, ratings.recommend, video.background:
    app.command()(command)
