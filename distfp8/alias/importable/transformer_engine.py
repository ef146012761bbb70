from distfp8.alias import table

table.register()
