"""Messages that wait in the application's own database until their transaction has committed."""
