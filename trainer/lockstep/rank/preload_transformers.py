"""What the fork server imports for `language_model`. It would add seconds to each recovery."""

import contextlib
import gc

gc.disable()
with contextlib.suppress(Exception):  # the rank says what is wrong
    from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: F401

    import lockstep.recipes.language_model  # noqa: F401
gc.freeze()
gc.enable()
