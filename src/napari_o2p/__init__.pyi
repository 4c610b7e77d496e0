from .features.backbone import load_backbone as load_backbone
from .images.image import Image as Image
from .io.files import read_annotations as read_annotations
from .io.files import read_image as read_image
from .io.files import read_labels as read_labels
from .jobs.areas.training import AreaTrainer as AreaTrainer
from .jobs.areas.training import train_areas as train_areas
from .jobs.model import Model as Model
from .jobs.objects.propose import propose as propose
from .jobs.objects.training import ObjectTrainer as ObjectTrainer
from .jobs.objects.training import train_objects as train_objects
from .jobs.regions.classify import classify as classify
from .jobs.regions.result import Classification as Classification
from .jobs.regions.training import RegionTrainer as RegionTrainer
from .jobs.regions.training import train_regions as train_regions
from .jobs.result import Segmentation as Segmentation
from .jobs.segment import segment as segment
from .pooling.describe import describe as describe
from .pooling.matrix_log import logm as logm
from .pooling.transformer import O2PTransformer as O2PTransformer
from .regions import Regions as Regions
from .store.model_file import load_model as load_model
from .store.model_file import save_model as save_model
from .workflows.measurements import measure as measure

__version__: str
from .jobs.objects.picker import ObjectPicker as ObjectPicker
from .workflows.project import Project as Project
