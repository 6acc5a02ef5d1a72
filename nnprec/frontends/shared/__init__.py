"""What front ends need to import a model: they only read it, and lower its operators."""
