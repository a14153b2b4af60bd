"""Rotary settings in a Hugging Face config, in their older and current spellings."""

import math
from typing import Any

from treadle.checkpoints.family import Json, Translation
from treadle.errors import TreadleError
from treadle.settings.model import ModelConfig

_TURNS = {"llama3": ("low_freq_factor", "high_freq_factor"), "yarn": ("beta_slow", "beta_fast")}


def rotary_translation(base: float = 10000.0, fraction: float | None = None) -> Translation:
    """Take the family's defaults. Without a default `fraction`, it always rotates whole heads."""

    def read(theirs: Json) -> Json:
        given = {**(theirs.get("rope_parameters") or {}), **(theirs.get("rope_scaling") or {})}

        def first(*keys: str) -> Any:
            return next(
                (source[key] for source in (given, theirs) for key in keys if source.get(key) is not None), None
            )

        ours = {"base": first("rope_theta", "rotary_emb_base") or base}
        share = first("partial_rotary_factor", "rotary_pct")
        if fraction is None and share not in (None, 1):
            raise TreadleError(f"The setting partial_rotary_factor={share} is not supported for this family.")
        ours["fraction"] = share or fraction or 1.0
        kind = given.get("rope_type", given.get("type", "default"))
        if kind == "default":
            return {"rotary": ours}
        if kind not in ("linear", "dynamic", *_TURNS) or not given.get("truncate", True):
            raise TreadleError(
                f"The rotary scaling {given} is not supported. These are: linear, dynamic, llama3, yarn."
            )
        original = given.get("original_max_position_embeddings") or theirs["max_position_embeddings"]
        factor = given.get("factor") or theirs["max_position_embeddings"] / original
        ours.update(scaling=kind, factor=factor)
        if kind in _TURNS:
            slow, fast = _TURNS[kind]
            ours.update(original_context=original, slow_turns=given.get(slow) or 1, fast_turns=given.get(fast) or 32)
        if kind == "yarn":
            both = given.get("mscale") and given.get("mscale_all_dim")
            above, below = (given["mscale"], given["mscale_all_dim"]) if both else (1, 0)
            ours["magnitude"] = given.get("attention_factor") or yarn_magnitude(factor, above) / yarn_magnitude(
                factor, below
            )
        return {"rotary": ours}

    def write(config: ModelConfig) -> Json:
        """The older spelling, which old and new readers both take."""
        rotary = config.rotary
        theirs: Json = {"rope_theta": rotary.base}
        if fraction is not None:
            theirs.update(rotary_emb_base=rotary.base, rotary_pct=rotary.fraction)
        if rotary.scaling != "none":
            scaling = theirs["rope_scaling"] = {"rope_type": rotary.scaling, "factor": rotary.factor}
            if rotary.scaling in _TURNS:
                scaling.update(zip(_TURNS[rotary.scaling], (rotary.slow_turns, rotary.fast_turns), strict=True))
                scaling["original_max_position_embeddings"] = rotary.original_context
            if rotary.scaling == "yarn":
                scaling["attention_factor"] = rotary.magnitude
        return theirs

    return Translation(read, write)


def yarn_magnitude(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))
