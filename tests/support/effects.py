from servetune.engines.effect import combined, flag_effects


def took_effect(*args, **keys):
    """Of all the flags together."""
    return combined(list(flag_effects(*args, **keys).values()))
