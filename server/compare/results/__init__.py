"""What a comparison's runs say together: analysis, tables and figures."""
