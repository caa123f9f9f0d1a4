from .charts import memory as memory
from .charts import quantization_error as quantization_error
from .figure import Figure as Figure
from .heat_maps import heat_map as heat_map
from .pictures import moves as moves
from .pictures import shards as shards
