{# Font sizes are in half points, and lengths in twips. The schema fixes the order of each element's children. #}
{% set heading_font %}
<w:rFonts w:eastAsia="黑体"/>{{ "" if is_chinese else "<w:b/>" | safe }}
{% endset %}
{% macro paragraph_style(id, name, size=none, based_on="Normal", next=none, font="", is_custom=false) %}
<w:style w:type="paragraph" w:customStyle="{{ is_custom | int }}" w:styleId="{{ id }}">
  <w:name w:val="{{ name }}"/><w:basedOn w:val="{{ based_on }}"/><w:next w:val="{{ next or id }}"/><w:qFormat/>
  <w:pPr>{{ caller() }}</w:pPr>
  <w:rPr>{{ font | safe }}{% if size %}<w:sz w:val="{{ size }}"/><w:szCs w:val="{{ size }}"/>{% endif %}</w:rPr>
</w:style>
{% endmacro %}
<w:styles xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main">
<w:docDefaults>
  <w:rPrDefault><w:rPr>
    <w:rFonts w:ascii="Times New Roman" w:hAnsi="Times New Roman" w:eastAsia="宋体" w:cs="Times New Roman"/>
    <w:sz w:val="{{ 24 if is_chinese else 22 }}"/>
    <w:lang w:val="en-GB" w:eastAsia="zh-CN"/>
  </w:rPr></w:rPrDefault>
  <w:pPrDefault/>
</w:docDefaults>
<w:style w:type="paragraph" w:default="1" w:styleId="Normal">
  <w:name w:val="Normal"/><w:qFormat/><w:pPr><w:widowControl/></w:pPr>
</w:style>
<w:style w:type="character" w:default="1" w:styleId="DefaultParagraphFont">
  <w:name w:val="Default Paragraph Font"/><w:semiHidden/>
</w:style>
<w:style w:type="table" w:default="1" w:styleId="TableNormal">
  <w:name w:val="Normal Table"/><w:semiHidden/>
  <w:tblPr><w:tblCellMar><w:left w:w="108" w:type="dxa"/><w:right w:w="108" w:type="dxa"/></w:tblCellMar></w:tblPr>
</w:style>

{% set line_spacing = 420 if is_chinese else 290 %}
{% call paragraph_style("BodyText", "Body Text") %}
  <w:spacing w:after="{{ 60 if is_chinese else 120 }}" w:line="{{ line_spacing }}" w:lineRule="atLeast"/>
  {% if is_chinese %}<w:ind w:firstLineChars="200" w:firstLine="480"/><w:jc w:val="both"/>{% endif %}
{% endcall %}
{% call paragraph_style("Conclusion", "Conclusion", based_on="BodyText", font="<w:b/>", is_custom=true) %}{% endcall %}
{% call paragraph_style("Placeholder", "To Complete", based_on="BodyText", is_custom=true) %}
  <w:shd w:val="clear" w:color="auto" w:fill="FFF2CC"/>
{% endcall %}
{% call paragraph_style("Formula", "Formula", next="BodyText", is_custom=true) %}
  <w:spacing w:before="80" w:after="140"/><w:jc w:val="center"/>
{% endcall %}
{% call paragraph_style("ListBullet", "List Bullet") %}
  <w:numPr><w:numId w:val="3"/></w:numPr>
  <w:spacing w:after="60" w:line="{{ line_spacing }}" w:lineRule="atLeast"/>
{% endcall %}

{% call paragraph_style("Heading1", "heading 1", 32, next="BodyText", font=heading_font) %}
  <w:keepNext/><w:keepLines/><w:numPr><w:numId w:val="1"/></w:numPr>
  <w:spacing w:before="400" w:after="200"/><w:outlineLvl w:val="0"/>
{% endcall %}
{% call paragraph_style("Heading2", "heading 2", 28, next="BodyText", font=heading_font) %}
  <w:keepNext/><w:keepLines/><w:numPr><w:ilvl w:val="1"/><w:numId w:val="1"/></w:numPr>
  <w:spacing w:before="260" w:after="120"/><w:outlineLvl w:val="1"/>
{% endcall %}
{% call paragraph_style("Heading3", "heading 3", 24, next="BodyText", font=heading_font) %}
  <w:keepNext/><w:keepLines/><w:numPr><w:ilvl w:val="2"/><w:numId w:val="1"/></w:numPr>
  <w:spacing w:before="200" w:after="100"/><w:outlineLvl w:val="2"/>
{% endcall %}
{% call paragraph_style("AppendixHeading", "Appendix Heading", 32, next="BodyText", font=heading_font, is_custom=true) %}
  <w:keepNext/><w:keepLines/><w:numPr><w:numId w:val="2"/></w:numPr>
  <w:spacing w:after="120"/><w:outlineLvl w:val="0"/>
{% endcall %}
{% call paragraph_style("FrontHeading", "Front Heading", 32, next="BodyText", font=heading_font, is_custom=true) %}
  <w:keepNext/><w:spacing w:after="240"/><w:jc w:val="center"/><w:outlineLvl w:val="0"/>
{% endcall %}

{% call paragraph_style("TOCHeading", "TOC Heading", 32, next="Normal", font=heading_font) %}
  <w:keepNext/><w:spacing w:after="200"/><w:jc w:val="center"/>
{% endcall %}
{% call paragraph_style("TOC1", "toc 1", font=heading_font) %}
  <w:tabs><w:tab w:val="right" w:leader="dot" w:pos="9070"/></w:tabs>
  <w:spacing w:before="40" w:line="340" w:lineRule="exact"/>
{% endcall %}
{% call paragraph_style("TOC2", "toc 2") %}
  <w:tabs><w:tab w:val="right" w:leader="dot" w:pos="9070"/></w:tabs>
  <w:spacing w:line="340" w:lineRule="exact"/><w:ind w:left="360"/>
{% endcall %}

{% call paragraph_style("CoverTop", "Cover Top", is_custom=true) %}<w:spacing w:after="1400"/>{% endcall %}
{% call paragraph_style("Title", "Title", 52, font=heading_font) %}
  <w:spacing w:after="300"/><w:jc w:val="center"/>
{% endcall %}
{% call paragraph_style("Subtitle", "Subtitle", 30) %}
  <w:spacing w:after="2400" w:line="520" w:lineRule="atLeast"/><w:contextualSpacing/><w:jc w:val="center"/>
{% endcall %}
{% call paragraph_style("CoverBlank", "Cover Blank", 28, is_custom=true) %}
  <w:tabs><w:tab w:val="left" w:pos="{{ 3300 if is_chinese else 3700 }}"/><w:tab w:val="left" w:leader="underscore" w:pos="7400"/></w:tabs>
  <w:spacing w:line="640" w:lineRule="exact"/><w:ind w:left="1700"/>
{% endcall %}
{% call paragraph_style("CoverNote", "Cover Note", 20, is_custom=true) %}
  <w:spacing w:before="900"/><w:jc w:val="center"/>
{% endcall %}

{% call paragraph_style("Header", "header", 18) %}
  <w:pBdr><w:bottom w:val="single" w:sz="4" w:space="1" w:color="000000"/></w:pBdr><w:jc w:val="center"/>
{% endcall %}
{% call paragraph_style("Footer", "footer", 18) %}<w:jc w:val="center"/>{% endcall %}

{% call paragraph_style("Caption", "caption", 21 if is_chinese else 20, next="BodyText", font=heading_font) %}
  <w:keepLines/><w:spacing w:before="120" w:after="100"/><w:jc w:val="center"/>
{% endcall %}
{% call paragraph_style("Figure", "Figure", next="Caption", is_custom=true) %}
  <w:keepNext/><w:spacing w:before="120"/><w:jc w:val="center"/>
{% endcall %}
{% call paragraph_style("Note", "Table or Figure Note", 18, next="BodyText", is_custom=true) %}
  <w:keepLines/><w:spacing w:before="60" w:after="160" w:line="250" w:lineRule="exact"/>
{% endcall %}
{% call paragraph_style("Spacer", "Spacer", 2, next="BodyText", is_custom=true) %}
  <w:spacing w:after="140" w:line="20" w:lineRule="exact"/>
{% endcall %}

{% call paragraph_style("TableText", "Table Text", 18, is_custom=true) %}
  <w:spacing w:before="30" w:after="30" w:line="240" w:lineRule="exact"/><w:jc w:val="center"/>
{% endcall %}
{% call paragraph_style("TableTextLeft", "Table Text Left", based_on="TableText", is_custom=true) %}
  <w:jc w:val="left"/>
{% endcall %}
{% call paragraph_style("TableHeader", "Table Header", based_on="TableText", font=heading_font, is_custom=true) %}
  <w:keepNext/>
{% endcall %}
{% call paragraph_style("TableHeaderLeft", "Table Header Left", based_on="TableHeader", is_custom=true) %}
  <w:jc w:val="left"/>
{% endcall %}
{% call paragraph_style("TableGroup", "Table Group", based_on="TableHeader", is_custom=true) %}
  <w:pBdr><w:bottom w:val="single" w:sz="4" w:space="1" w:color="000000"/></w:pBdr><w:ind w:left="40" w:right="40"/>
{% endcall %}
<w:style w:type="character" w:customStyle="1" w:styleId="Alert">
  <w:name w:val="Alert"/><w:qFormat/><w:rPr><w:b/><w:color w:val="B3261E"/></w:rPr>
</w:style>
<w:style w:type="table" w:customStyle="1" w:styleId="ThreeLineTable">
  <w:name w:val="Three-Line Table"/><w:basedOn w:val="TableNormal"/>
  <w:tblPr>
    <w:tblBorders>
      <w:top w:val="single" w:sz="12" w:space="0" w:color="000000"/>
      <w:bottom w:val="single" w:sz="12" w:space="0" w:color="000000"/>
    </w:tblBorders>
    <w:tblCellMar><w:left w:w="50" w:type="dxa"/><w:right w:w="50" w:type="dxa"/></w:tblCellMar>
  </w:tblPr>
</w:style>
</w:styles>
