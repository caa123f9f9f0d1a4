from .formats.detect import FileFormat as FileFormat
from .formats.detect import register_format as register_format
from .schemes.registry import register_scheme as register_scheme
from .views.packed_view import PackedView as PackedView
from .views.tensors import FileTensor as FileTensor
