from .decoder_fit import fit as fit
from .gpus import absent_mesh as absent_mesh
from .report import Fit as Fit
from .step_fit import fit_step as fit_step
from .step_fit import overlap_options as overlap_options
from .step_time import StepTime as StepTime
