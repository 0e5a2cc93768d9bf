from markdown_it import MarkdownIt

from miralib.markdown import markdown_table


def test_a_name_stays_text_in_its_own_cell():
    text = markdown_table(["Arm", "n"], [["a | b\n<img src=x>", 3], ["**x** < 1", 4]])
    html = MarkdownIt().enable("table").render(text)
    assert "<td>a | b &lt;img src=x&gt;</td>\n<td>3</td>" in html
    assert "<td><strong>x</strong> &lt; 1</td>" in html
