"""Each model as a small description on logits, which is all that the other layers know of it."""

from jaxreg.maths.families.bernoulli import Bernoulli
from jaxreg.maths.families.categorical import Categorical
from jaxreg.maths.families.family import Family, OneLogit
from jaxreg.maths.families.gaussian import Gaussian

__all__ = ["Bernoulli", "Categorical", "Family", "Gaussian", "OneLogit"]
