"""Varied text that is no caller's, by which a model's hidden states are measured.

Stored keys were standardized by it, so it must not change without a migration.
"""

REFERENCE = """\
The committee met on Tuesday to review the budget, and agreed that the bridge should be repaired\
 before winter. "We cannot wait another year," the mayor said.
Water boils at a lower temperature on a mountain, because the air pressure there is lower. This \
is why cooks must leave rice in the pot for longer.
If the file does not exist, the function raises an error. Otherwise it returns a list of lines:
def read(path):
    with open(path) as file:
        return [line.strip() for line in file]
She walked down to the harbour at dawn, when the boats were still out, and counted the gulls on \
the wall. Nobody had told her that it would be so cold.
The tenant shall pay the rent on the first day of each month, and may not sublet the premises \
without the owner's written consent.
Sure! Here are three steps that you can try:
1. Restart the router.
2. Check that the cable is plugged in.
3. Call your provider if the light stays red.
In 1848 the railway reached the valley, and its population rose from 2,300 to 15,000 within ten \
years.
Le train part à huit heures. Der Zug kommt heute später an. El tren sale por la mañana.
"""
