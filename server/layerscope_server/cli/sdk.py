"""`layerscope sdk`"""

import click

from layerscope_server.errors import InputError


@click.command("sdk")
@click.option("--sources", is_flag=True, help="Name the library's C files, to compile them in, for any processor.")
@click.option("--prefix", is_flag=True, help="Print the folder, for CMAKE_PREFIX_PATH. It has lib/pkgconfig too.")
def command(sources: bool, prefix: bool) -> None:
    """Print the flags that compile and link against the C library.

    As in: cc app.c $(layerscope sdk)
    """
    from layerscope.auto import SDK

    include, lib = SDK / "include", SDK / "lib"
    if sources and prefix:
        raise click.UsageError("--sources and --prefix do not go together.")
    if not include.is_dir():
        raise InputError(f"{include} is missing: install layerscope again")
    if prefix:
        click.echo(SDK)
    elif any(map(str.isspace, str(SDK))):
        raise InputError(f"a shell would split the flags at the space in {SDK}: use CMake, with --prefix")
    elif sources:
        click.echo(f"-I{include} {' '.join(map(str, sorted(SDK.glob('src/*/*.c'))))} -pthread -Wl,-z,nodelete")
    elif (lib / "liblayerscope.so").exists():
        click.echo(f"-I{include} -L{lib} -Wl,-rpath,{lib} -llayerscope")
    else:
        raise InputError("the C library was not built, as that needs Linux and a compiler: use --sources")
