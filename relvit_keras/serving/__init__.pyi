from .client.client import Client as Client
from .exporting.publishing import export as export
from .protocol import ServingError as ServingError
