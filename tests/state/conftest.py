from tests.training.conftest import quick_compiles as quick_compiles
