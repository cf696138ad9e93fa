"""The public names. `__init__.py` reads this list, and imports each on first use."""

from .api.archive import Archive as Archive
from .api.archive import ArchivedForecast as ArchivedForecast
from .api.batch import batch_fit as batch_fit
from .api.batch import batch_forecast as batch_forecast
from .api.critical_rainfall import CriticalRainfall as CriticalRainfall
from .api.critical_rainfall import critical_rainfall as critical_rainfall
from .api.display import plot as plot
from .api.display import use_language as use_language
from .api.document import write_document as write_document
from .api.export import export as export
from .api.fitting import fit as fit
from .api.grading import grade as grade
from .api.level_rules import LevelForecast as LevelForecast
from .api.level_rules import LevelRules as LevelRules
from .api.level_rules import rules as rules
from .api.loading import load as load
from .api.models import State as State
from .api.models import calibrate as calibrate
from .api.models import sample as sample
from .api.models import sensitivity as sensitivity
from .api.models import simulate as simulate
from .api.records import Check as Check
from .api.records import check as check
from .api.routing import Routing as Routing
from .api.routing import route as route
from .api.schemes import Floods as Floods
from .api.schemes import Forecast as Forecast
from .api.schemes import Hindcast as Hindcast
from .api.schemes import Scheme as Scheme
from .api.systems import SystemCheck as SystemCheck
from .api.systems import SystemForecast as SystemForecast
from .api.systems import SystemHindcast as SystemHindcast
from .api.systems import SystemScheme as SystemScheme
from .domain.basin import Basin as Basin
from .domain.river_system import RiverSystem as RiverSystem
from .inference.posterior import Posterior as Posterior
from .io.records import read_basin as read_basin
from .io.river_system import read_system as read_system
from .trees.classifier import C45Classifier as C45Classifier
from .utils.errors import InputError as InputError
from .utils.errors import MigrationWarning as MigrationWarning
from .utils.progress import progress_bar as progress_bar
from .workspace.store import Workspace as Workspace

__version__: str
