"""Makes Triton's interpreter several times faster, and changes nothing that it computes."""


def patch_once_a_launch():
    """It rebinds all of triton.language at each call of a device function. Once a file will do."""
    from triton.runtime import interpreter

    patch, launch, done = (
        getattr(interpreter, "_patch_lang", None),
        interpreter.GridExecutor.__call__,
        set(),
    )
    if patch is None:
        return

    def patch_if_new(function):
        if function.__module__ not in done:
            done.add(function.__module__)
            return patch(function)

    def launch_afresh(self, *args, **options):
        done.clear()
        return launch(self, *args, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_if_new, launch_afresh
