"""What `report` writes, and an export begins with: an account of a job for someone who lacks its store.

content   gathers what both forms say, and makes a job's text fit to be shared
markdown  is the short form, for a ticket
page      is the long form: one HTML file with no script, which adds page.css to the viewer's style sheets
plots     draws the page's plots
markup    builds HTML in which all other text stays text, and keeps it to a size
"""
