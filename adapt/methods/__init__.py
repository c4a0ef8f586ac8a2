"""One module per method. Importing this package registers them, and the models that run them."""

from adapt.methods.adapt import Adapt
from adapt.methods.adapt_plus import AdaptPlus
from adapt.methods.balconpas import BalConpas
from adapt.methods.comformer import CoMFormer
from adapt.methods.eclipse import Eclipse
from adapt.methods.finetune import Finetune
from adapt.methods.mib import MiB
from adapt.methods.plop import PLOP
from adapt.methods.shared_student import SharedStudent
from adapt.methods.simcis import SimCIS

__all__ = [
    "PLOP",
    "Adapt",
    "AdaptPlus",
    "BalConpas",
    "CoMFormer",
    "Eclipse",
    "Finetune",
    "MiB",
    "SharedStudent",
    "SimCIS",
]
